"""The mutants of attention that the emulator does not catch, and why."""

from tests.kernels.mutator import Survivor

SURVIVORS = (
    Survivor(
        "bar.red",
        "removed",
        ("find_holes(",),
        "Its answer is then never written, and reads as true. A false alarm of a hole only costs time.",
        template="attention/prepare",
    ),
    Survivor(
        "bar.warp.sync",
        "removed",
        ("by_one_lane(", "__syncwarp()"),
        "No data depends on it. It makes the lanes meet again, so that ptxas keeps uniform registers.",
        template="attention/",
    ),
    Survivor(
        "bar.warp.sync",
        "removed",
        ("return_stage()", "__syncwarp()"),
        "The lane that stored must have waited before lane 0 releases. The emulator always elects lane 0.",
        template="attention/wgmma",
    ),
    Survivor(
        "mbarrier.arrive",
        "removed",
        ("consumer.tail()", "return_stage()"),
        "After the last task, nothing waits for the stage. Only the wait for the store before it matters.",
        template="attention/wgmma",
    ),
    *(
        Survivor(
            "cp.async.wait_group",
            mutation,
            ("loader_.load(", "cp_async_wait<1>()"),
            "It waits for the tile before, and this kernel has flushed that one already.",
            template="attention/wgmma_wide",
        )
        for mutation in ("removed", "leaves one more pending")
    ),
    *(
        Survivor(
            "cp.async.wait_group",
            mutation,
            ("loader.tail()",),
            "Copies of zeros may still be on their way to shared memory that the next block will get. The "
            "emulator gives each block memory of its own.",
            template="attention/mma_sync",
        )
        for mutation in ("removed", "leaves one more pending")
    ),
    *(
        Survivor(
            f"tcgen05.fence::{side}",
            "removed",
            ("tmem_syncthreads()",),
            "Allocation is synchronous, and each access has been fenced by the time that its columns are "
            "freed. The fences keep these two barriers to the manual's pattern.",
            template="attention/tcgen05",
        )
        for side in ("before", "after")
    ),
    Survivor(
        "tcgen05.fence::after",
        "removed",
        ("_pipeline.consumer_wait(",),
        "The pipeline's own fence. The MMA warp next waits for S or P, which fences again before any MMA.",
        template="attention/tcgen05",
    ),
    Survivor(
        "wgmma.fence",
        "removed",
        ("issue_pv(o, p, previous)",),
        "The fence before the MMAs of Q K^T covers these registers too. The last step has only this one.",
        template="attention/wgmma",
    ),
    *(
        Survivor(
            "bar.sync",
            mutation,
            ("ping_pong_.tail()",),
            "It only takes up the last arrival, so that the block leaves no named barrier half complete.",
            template="attention/wgmma",
        )
        for mutation in ("removed", "only arrives")
    ),
)
