"""The shortlist that an installed wheel makes for itself, of the variants that it holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.hardware import Gpu
from tilewright.measure.tuning.shortlist import Contest, Shortlist, shuffled_order
from tilewright.measure.workload import Entry
from tilewright.runtime import library
from tilewright.runtime.measurements import Measurements

# A row's candidates are the model's best, as long as it puts them within this factor of its favourite.
MOST_CANDIDATES, WIDEST_GAP = 8, 3.0


@dataclass(frozen=True)
class Shipped:
    contests: Sequence[Contest]

    def __call__(self, gpu: Gpu) -> Shortlist:
        return Shortlist(library.shipped(), gpu, self.contests)


def contests_for(entries: Iterable[Entry], gpu: Gpu, known: Measurements) -> Iterator[Contest]:
    """One for each distinct problem. It has no candidates if no shipped variant takes the problem."""
    shipped = library.shipped()
    kernels = [variant.kernel for variant in shipped.variants(shipped.arch_for(gpu)).values()]
    # A variant with a line on a problem runs again there once its code has changed, to replace that line.
    veterans = defaultdict(set)
    for key in known.results:
        veterans[key.problem].add(key.variant)
    # A row is timed as a whole, so its time belongs to a problem only if it has no other.
    rows = {entry.problems[0].key: entry for entry in entries if len(entry.problems) == 1}
    for entry in sorted(rows.values(), key=lambda entry: shuffled_order(entry.problems[0])):
        (problem,) = entry.problems
        able = (one for one in kernels if one.op == problem.op and one.refusal(problem, gpu) is None)
        priced = sorted((kernel.cost(problem, gpu).seconds, kernel.name) for kernel in able)
        wanted = {name for seconds, name in priced[:MOST_CANDIDATES] if seconds <= WIDEST_GAP * priced[0][0]}
        # What runs today must take part, or tuning could make a row slower.
        incumbent = shipped.timing(gpu, problem)
        wanted |= veterans[problem.key] | ({incumbent.variant} if incumbent else set())
        yield Contest(entry.op, str(entry.row), [name for _, name in priced if name in wanted], shipped=())
