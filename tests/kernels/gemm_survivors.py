"""The mutants of the GEMM loops that the emulator does not catch, and why."""

from tests.kernels.mutator import Survivor

SURVIVORS = (
    Survivor(
        "bar.warp.sync",
        "removed",
        ("chunk_of(buffer, row, square)", "__syncwarp()"),
        "Each lane points ldmatrix at the chunk that it wrote itself, so the emulator sees no other reader. "
        "On a GPU the values go to other lanes.",
    ),
    Survivor(
        "wgmma.fence",
        "removed",
        ("issue_k_block(true)",),
        "The manual needs no fence between MMAs of one shape on the same accumulator. ptxas does, and puts "
        "it back with C7519, which fails the build.",
    ),
    Survivor(
        "bar.warp.sync",
        "removed",
        ("Mainloop::run(", "__syncwarp()"),
        "It gathers the warp for an aligned cluster barrier, and the emulator gathers it there by itself.",
    ),
    *(
        Survivor(
            "bar.warp.sync",
            "removed",
            (caller, "__syncwarp()"),
            "It keeps one lane from releasing a stage that another still waits for or reads. Nothing splits "
            "the warp before it, and the emulator runs the lanes of such a warp in step.",
            template=template,
        )
        for template, caller in (
            ("grouped_matmul/wgmma", "release_unread("),
            ("grouped_matmul/fp8/wgmma", "release_unread("),
            ("matmul/wgmma", "product.compute("),
        )
    ),
    Survivor(
        "bar.warp.sync",
        "removed",
        ("could reach the wait first",),
        "Without it the weights may be prefetched too late, which changes no result.",
    ),
    Survivor(
        "mbarrier.try_wait",
        "never waits",
        ("producer_tail(", "producer_acquire(state)", "empty_"),
        "In the emulator a thread's commits land in order, so the accumulator's, which consumers wait for, "
        "is the last. The manual orders each commit only after its MMAs.",
    ),
    Survivor(
        "tcgen05.wait::ld",
        "removed",
        ("add_k_block(totals", "tmem_wait_loads()"),
        "The manual lets a thread use what it loaded without a wait. Only the last one hands TMEM back.",
        template="matmul/tcgen05",
        single_copy=True,
    ),
    Survivor(
        "mbarrier.try_wait",
        "stays within its block",
        ("wait_cluster",),
        "The emulator gives every mbarrier the cluster's scope, since CUTLASS's pipelines wait for other "
        "blocks at the default scope and work on hardware. The manual asks for the wider one.",
    ),
    Survivor(
        "bar.sync",
        "removed",
        ("loader.init(scheduler)",),
        "Until the barrier of the first k-block, only the thread that initialised the mbarriers uses them.",
    ),
    *(
        Survivor(
            "mbarrier.arrive",
            "removed",
            ("product.compute(", "pipeline.consumer_release(in_flight)"),
            "A block of a split has a single tile, so nothing waits for the stage that it releases last.",
            template=f"{op}/wgmma_split",
            single_copy=True,
        )
        for op in ("matmul", "gated_linear")
    ),
    *(
        Survivor(
            opcode,
            "removed",
            ("product.compute(", line),
            "The same for fp8, whose last stage is released after the scales of its columns are read.",
            template="matmul/wgmma_split",
        )
        for opcode, line in (
            ("mbarrier.arrive", "consumer_release(stage)"),
            ("bar.warp.sync", "__syncwarp()"),
        )
    ),
    Survivor(
        "bar.warp.sync",
        "removed",
        ("epilogue.store(scratch", "__syncwarp()"),
        "It protects a staging tile from the next one. Where a warp has a single one, the block's barrier "
        "or its exit comes first.",
        template="scaled_matmul/mma_sync",
        single_copy=True,
    ),
    Survivor(
        "bar.warp.sync",
        "removed",
        ("add_staged_residual<", "__syncwarp()"),
        "These ops share the matmul's epilogues but take no residual, so no call of theirs reaches it.",
        ops=("conv2d", "scaled_matmul"),
    ),
    *(
        Survivor(
            opcode,
            mutation,
            source,
            "It orders an MMA after the loads of the tile before, and a block of a split has a single tile.",
            template="gated_linear/tcgen05_split",
        )
        for opcode, mutation, source in (
            ("mbarrier.try_wait", "never waits", ("accumulators.producer_acquire(", "empty_")),
            ("tcgen05.fence", "removed", ("pipeline.consumer_wait(state)", "tmem_fence_after_sync()")),
        )
    ),
)
