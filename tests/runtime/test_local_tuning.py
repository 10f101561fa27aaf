"""What the loader makes of the file that TILEWRIGHT_MEASUREMENTS names. Its figures are made up."""

import pytest

import tilewright as tw
from tests.support.cubins import publish_kernels
from tests.support.saboteurs import ROW, honest_kernels
from tilewright.measure import workload
from tilewright.measure.tuning import shipped
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library, measurements, selection
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.launch_plan import make_plan
from tilewright.runtime.library import Library
from tilewright.runtime.measurements import Key, Measurements, Result

pytestmark = pytest.mark.filterwarnings("error")
(PROBLEM,) = ROW.call().lower().problems
HUNG, OTHER_CODE = Result(outcome="hung"), "0" * 12


@pytest.fixture(scope="module")
def cubins(tmp_path_factory):
    return publish_kernels(tmp_path_factory.mktemp("tuned") / "cubins", honest_kernels(3))


@pytest.fixture
def variants(cubins, tmp_path):
    """In the model's order, of a library that goes by my.tsv."""
    found = Library(cubins, tmp_path / "my.tsv").variants_on(get_device(0))
    return [found[kernel.name] for kernel in honest_kernels(3)]


def key_of(variant, code=None):
    return Key(PROBLEM.key, variant.kernel.name, code or measurements.codes_of(variant)[0])


def save(variants, results, gpu=None):
    path = variants[0].library.measurements
    Measurements(gpu or get_device(0).gpu.identity, (9, 0), results).save(path.parent, path.name)


def ranked(variants, problem=PROBLEM):
    return [choice.variant for choice in selection.rank(problem, get_device(0).gpu, variants)]


def test_the_fastest_takes_its_own_problem_only(variants):
    first, second, third = variants
    save(variants, {key_of(first): Result(9, 0), key_of(second): Result(8, 0), key_of(third): Result(7, 0)})
    assert ranked(variants)[0] is third and ranked([first, second])[0] is second
    (other,) = MatmulRow(m=64, n=64, k=56).call().lower().problems
    assert selection.rank(other, get_device(0).gpu, variants)[0].price.is_modelled


def test_a_failure_on_any_problem_bars_the_variant_unless_it_is_named(variants):
    first = variants[0]
    save(variants, {key_of(first): Result(1, 0), key_of(first)._replace(problem="another"): HUNG})
    assert ranked(variants) == variants[1:]
    assert make_plan(ROW.call()._replace(config=first), get_device(0).gpu).kernels[0] == first.kernel.name


def test_a_call_is_refused_if_every_variant_is_barred(variants):
    save(variants, dict.fromkeys(map(key_of, variants), HUNG))
    with pytest.raises(
        tw.UnsupportedError, match=r"my.tsv bars every kernel that takes this matmul.*hung on"
    ):
        ranked(variants)


def test_a_file_of_another_gpu_is_reported_once_and_not_applied(variants):
    save(variants, {key_of(variants[0]): HUNG, key_of(variants[2]): Result(1, 0)}, gpu="Another, 2 SMs")
    with pytest.warns(
        RuntimeWarning, match="it was measured on Another, 2 SMs, and is not applied"
    ) as caught:
        assert ranked(variants) == ranked(variants) == variants
    assert len(caught) == 1


def test_lines_of_other_code_are_reported_once_and_the_rest_applied(variants):
    first, second, third = variants
    stale = {key_of(first, OTHER_CODE): HUNG, key_of(third, OTHER_CODE): Result(1, 0)}
    save(variants, stale | {key_of(second): Result(5, 0)})
    with pytest.warns(RuntimeWarning, match="2 of its 3 lines are for other machine code") as caught:
        assert ranked(variants) == ranked(variants) == [second, first, third]
    assert len(caught) == 1


def test_a_line_that_was_measured_again_or_never_shipped_is_no_cause_for_a_warning(variants):
    third, unshipped = variants[2], Key(PROBLEM.key, "unshipped", OTHER_CODE)
    save(variants, {key_of(third, OTHER_CODE): HUNG, key_of(third): Result(5, 0), unshipped: Result(1, 0)})
    assert ranked(variants)[0] is third


def test_format_1_applies_where_the_source_is_the_same(variants):
    third = variants[2]
    source = measurements.codes_of(third)[1].removeprefix("source:")
    third.library.measurements.write_text(
        f"# tilewright measurements, format 1\n# gpu: {get_device(0).gpu.identity}\n"
        f"# compute capability: 9.0\n{PROBLEM.key}\t{third}\t{source}\t7.000\t0.100\tok\n"
    )
    assert ranked(variants)[0] is third


def test_a_damaged_file_fails_every_call_with_its_line(variants):
    save(variants, {key_of(variants[0]): Result(1, 0)})
    path = variants[0].library.measurements
    path.write_text(path.read_text().replace("1.000", "fast"))
    for _ in range(2):
        with pytest.raises(tw.Error, match=r"TILEWRIGHT_MEASUREMENTS: .*my.tsv:5: fast us"):
            ranked(variants)


def test_tune_tries_the_models_best_and_whatever_has_a_line(variants, monkeypatch):
    monkeypatch.setattr(library, "shipped", lambda: variants[0].library)
    monkeypatch.setattr(shipped, "MOST_CANDIDATES", 1)
    known = Measurements("", (9, 0), {key_of(variants[2], OTHER_CODE): HUNG})
    rows = [workload.parse_row(f"matmul {ROW}")] * 2
    (contest,) = shipped.contests_for(rows, get_device(0).gpu, known)
    assert contest.candidates == [variants[0].kernel.name, variants[2].kernel.name]
