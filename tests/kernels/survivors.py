"""The mutants that the emulator does not catch, and why. None is a reason to change a kernel."""

from typing import NamedTuple


class Survivor(NamedTuple):
    opcode: str  # how it starts
    mutation: str
    source: tuple[str, ...]  # each is part of a line through which the instruction is reached
    reason: str
    # It is caught when all its unrolled copies change, but not when a certain one does.
    single_copy: bool = False

    def excuses(self, mutant):
        return (
            mutant.site.opcode.startswith(self.opcode)
            and mutant.mutation == self.mutation
            and all(any(part in line for line in mutant.site.calls) for part in self.source)
        )


SURVIVORS = (
    Survivor(
        "wgmma.fence",
        "removed",
        ("issue_step(true)",),
        "The manual needs no fence between MMAs of one shape on the same accumulator. ptxas does, and puts "
        "it back with C7519, which fails the build.",
    ),
    Survivor(
        "bar.warp.sync",
        "removed",
        ("Loop::run(", "__syncwarp()"),
        "It gathers the warp for an aligned cluster barrier, and the emulator gathers it there by itself.",
    ),
    Survivor(
        "mbarrier.try_wait",
        "stays within its block",
        ("wait_for_peers",),
        "The emulator gives every mbarrier the cluster's scope, since CUTLASS's pipelines wait for other "
        "blocks at the default scope and work on hardware. The manual asks for the wider one.",
    ),
)
