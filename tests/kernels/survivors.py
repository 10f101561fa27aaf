"""The mutants that the emulator does not catch, and why. None is a reason to change a kernel."""

import re
from typing import NamedTuple


class Survivor(NamedTuple):
    opcode: str  # how it starts
    mutation: str
    source: tuple[str, ...]  # parts of consecutive lines among those through which it is reached
    reason: str
    template: str = ""  # how its name starts
    # It is caught when all its unrolled copies change, but not when a certain one does.
    single_copy: bool = False

    def excuses(self, variant, mutant):
        lines = ".*\n.*".join(map(re.escape, self.source))
        return bool(
            variant.kernel.template.startswith(self.template)
            and mutant.site.opcode.startswith(self.opcode)
            and mutant.mutation == self.mutation
            and re.search(lines, "\n".join(mutant.site.calls))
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
        "never waits",
        ("ring.drain(", "acquire(cursor)", "multiplied_"),
        "In the emulator a thread's commits land in order, so the accumulator's, which consumers wait for, "
        "is the last. The manual orders each commit only after its MMAs.",
    ),
    Survivor(
        "tcgen05.wait::ld",
        "removed",
        ("add_step(totals", "tmem_await_loads()"),
        "The manual lets a thread use what it loaded without a wait. Only the last one hands TMEM back.",
        template="matmul/tcgen05",
        single_copy=True,
    ),
    Survivor(
        "mbarrier.try_wait",
        "stays within its block",
        ("wait_for_peers",),
        "The emulator gives every mbarrier the cluster's scope, since CUTLASS's pipelines wait for other "
        "blocks at the default scope and work on hardware. The manual asks for the wider one.",
    ),
    Survivor(
        "bar.sync",
        "removed",
        ("loader.init()",),
        "Until the barrier of the first step, only the thread that initialised the mbarriers uses them.",
    ),
    Survivor(
        "mbarrier.arrive",
        "removed",
        ("product.compute(", "ring.release(in_flight)"),
        "A block of a split has a single tile, so nothing waits for the stage that it releases last.",
        template="matmul/wgmma_split",
        single_copy=True,
    ),
    Survivor(
        "bar.warp.sync",
        "removed",
        ("epilogue.store(scratch", "__syncwarp()"),
        "It protects a patch from the next one. Where a warp has a single patch, the block's barrier or its "
        "exit comes first.",
        template="scaled_matmul/sync",
        single_copy=True,
    ),
    *(
        Survivor(
            "cp.async.wait_group",
            mutation,
            ("loader.drain()",),
            "Copies of zeros may still be on their way to shared memory that the next block will get. The "
            "emulator gives each block memory of its own.",
            template="attention/sync",
        )
        for mutation in ("removed", "leaves one more pending")
    ),
    *(
        Survivor(
            f"tcgen05.fence::{side}",
            "removed",
            ("sync_tmem_users()",),
            "Allocation is synchronous, and each access has been fenced by the time that its columns are "
            "freed. The fences keep these two barriers to the manual's pattern.",
            template="attention/tcgen05",
        )
        for side in ("before", "after")
    ),
    Survivor(
        "tcgen05.fence::after",
        "removed",
        ("_ring.await(",),
        "The ring's own fence. Attention next takes over columns of TMEM, with another before any MMA.",
        template="attention/tcgen05",
    ),
    Survivor(
        "wgmma.fence",
        "removed",
        ("issue_sums(sums, weights, previous)",),
        "The fence before the scores' MMAs covers these registers too. The last step has only this one.",
        template="attention/wgmma",
    ),
    *(
        Survivor(
            "bar.sync",
            mutation,
            ("turns_.finish()",),
            "It only takes up the last turn, so that the block leaves no named barrier half complete.",
            template="attention/wgmma",
        )
        for mutation in ("removed", "only arrives")
    ),
)
