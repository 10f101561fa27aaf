"""The mutants of attention that the emulator does not catch, and why."""

from tests.kernels.mutator import Survivor

SURVIVORS = (
    *(
        Survivor(
            "cp.async.wait_group",
            mutation,
            ("loader.drain()",),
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
        ("_ring.consumer_wait(",),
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
