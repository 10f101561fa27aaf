"""Finds the synchronisation in a kernel's PTX, and removes or weakens one piece of it."""

import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from generator.compile.toolchain import LANGUAGE, PACKAGES, SOURCE, run_tool

# Not setmaxnreg, which only moves registers, nor griddepcontrol.launch_dependents, which is a hint.
SYNCHRONISATION = re.compile(
    r"""(?<![\w.%$])(?P<guard>@!?[%\w]+\s+)?
    (?P<opcode>(?:
        fence | membar | bar | barrier | griddepcontrol\.wait
      | mbarrier\.(?:arrive\w* | expect_tx | try_wait | test_wait)
      | (?:wgmma | tcgen05 | cp\.async | cp\.async\.bulk)\.(?:fence | commit\w* | wait\w* | mbarrier)
    )(?:[.:][\w.:]*)?)
    (?P<operands>(?:[ \t][^;\n]*)?);""",
    re.VERBOSE,
)

# By name: a pattern in an instruction, and what replaces it.
MUTATIONS = {
    "removed": (r"^(?!.*mbarrier\.t).*", ""),
    "never waits": (r"mbarrier\.t\S+\s+([%\w]+),.*", r"setp.eq.u32 \1, 0, 0;"),
    "leaves one more pending": (r"(wait_group\S*\s+)(\d+)", lambda found: f"{found[1]}{int(found[2]) + 1}"),
    "only arrives": (r"\b(bar|barrier)(\.cta)?\.sync(\S*\s[^,]+,)", r"\1.arrive\3"),
    "expects no bytes": (r"(mbarrier\.arrive)\.expect_tx(.*\]),.*", r"\1\2;"),
    "is no proxy fence": (r"fence\.proxy\.async.*", "fence.acq_rel.cta;"),
    "releases nothing": (r"(barrier\.cluster\.arrive)(?!\.relaxed)(\.release)?", r"\1.relaxed"),
    "stays within its block": (r"(mbarrier\.\S*\.(acquire|release))\.cluster", r"\1.cta"),
}

_FILE = re.compile(r'\.file\s+(\d+)\s+"(.+?)"')
_LOCATION = re.compile(r"\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?")


class Site(NamedTuple):
    """A piece of synchronisation in the source. Unrolling may have made several instructions of it."""

    opcode: str
    calls: tuple[str, ...]  # the source lines through which it is reached, outermost first

    def __str__(self):
        return "\n      ".join((self.opcode, *self.calls))


class Mutant(NamedTuple):
    site: Site
    mutation: str
    ptx: str


class Survivor(NamedTuple):
    """A mutant that the emulator does not catch. None is a reason to change a kernel."""

    opcode: str  # how it starts
    mutation: str
    source: tuple[str, ...]  # parts of consecutive lines among those through which it is reached
    reason: str
    template: str = ""  # how its name starts
    # It is caught when all its unrolled copies change, but not when a certain one does.
    single_copy: bool = False
    ops: tuple[str, ...] = ()  # if it holds only for their kernels, where several ops share a template

    def excuses(self, variant, mutant):
        lines = ".*\n.*".join(map(re.escape, self.source))
        return bool(
            variant.kernel.template.startswith(self.template)
            and (not self.ops or variant.kernel.op in self.ops)
            and mutant.site.opcode.startswith(self.opcode)
            and mutant.mutation == self.mutation
            and re.search(lines, "\n".join(mutant.site.calls))
        )


def opcodes(ptx):
    return [found["opcode"] for found in SYNCHRONISATION.finditer(ptx)]


class Annotated:
    """A compiled kernel's PTX, made again with the source line of each instruction."""

    def __init__(self, compiled):
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(compiled.folder, Path(scratch, "kernel")).resolve()
            flags = ("--ptx", "-lineinfo", LANGUAGE, f"-arch={compiled.kernel.arch}", "-I.")
            run_tool(PACKAGES / "cu13/bin/nvcc", *flags, SOURCE, "-o", "lines.ptx", folder=folder)
            self.ptx = (folder / "lines.ptx").read_text()
            self._sources = {
                number: Path(path).read_text().splitlines()
                for number, path in _FILE.findall(self.ptx)
                if folder in Path(path).parents
            }
        assert sorted(opcodes(self.ptx)) == sorted(opcodes(compiled.ptx)), "line numbers changed the code"

    def sites(self):
        """The instructions of each site."""
        events = [*_LOCATION.finditer(self.ptx), *SYNCHRONISATION.finditer(self.ptx)]
        sites, chains, chain = defaultdict(list), {None: ()}, ()
        for found in sorted(events, key=lambda found: found.start()):
            if found.re is _LOCATION:
                location, caller = found.groups()
                chain = chains[location] = (*chains[caller], *self._line_at(location))
            else:
                sites[Site(found["opcode"], chain)].append(found)
        return sites

    def _line_at(self, location):
        """Nothing for a line of CUDA's own headers, or for none at all."""
        file, line, _ = location.split()
        return [self._sources[file][int(line) - 1].strip()] if file in self._sources and int(line) else []

    def mutants(self, each_copy=False):
        """Of all a site's instructions at once; or, where it has several, of each alone."""
        for site, copies in self.sites().items():
            if each_copy and len(copies) == 1:
                continue
            for mutation in MUTATIONS:
                for chosen in [[copy] for copy in copies] if each_copy else [copies]:
                    if (ptx := mutate(self.ptx, chosen, mutation)) != self.ptx:
                        yield Mutant(site, mutation, ptx)


def mutate(ptx, instructions, mutation):
    for found in reversed(instructions):
        ptx = ptx[: found.start()] + re.sub(*MUTATIONS[mutation], found[0], count=1) + ptx[found.end() :]
    return ptx
