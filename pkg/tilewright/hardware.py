"""Architectures and GPUs, as data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from tilewright.errors import UnsupportedError

KIB, MIB = 1 << 10, 1 << 20
# The driver keeps this much of an SM's shared memory for each block.
RESERVED_SHARED_BYTES = KIB
# The family whose best tensor-core instruction is mma.sync, as GPUS= files spell it.
MMA_SYNC = "sync"
# The best tensor-core instruction, by the major of the compute capability.
FAMILIES = {8: MMA_SYNC, 9: "wgmma", 10: "tcgen05", 11: "tcgen05", 12: MMA_SYNC}
# Thor's compute capability before CUDA 13. It is not of the B200's family.
_EARLY_THOR = (10, 1)
_ORIN = (8, 7)


@dataclass(frozen=True)
class Arch:
    """A compiler target."""

    name: str
    capability: tuple[int, int]
    family: str  # its best tensor-core instruction
    shared_bytes: int  # the most that a block can have on any GPU that runs it
    gpus: tuple[Gpu, ...] = field(default=(), compare=False)  # those that have it as their target

    def __repr__(self) -> str:
        return self.name

    @property
    def short(self) -> str:
        return self.name.replace("_", "")

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """A cubin for `a` or for a Jetson needs that compute capability; others, its major and no older."""
        if self.name.endswith("a") or self.capability in (_ORIN, _EARLY_THOR) or capability == _EARLY_THOR:
            return capability == self.capability
        return capability[0] == self.capability[0] and capability >= self.capability


@dataclass(frozen=True)
class Gpu:
    """What the cost model knows of a GPU. Rates are the vendor's peaks, per second."""

    name: str
    product: str  # as the driver names it
    capability: tuple[int, int]
    target: str  # the architecture to compile for it
    family: str
    sms: int
    shared_bytes: int  # the most that a block can have
    l2_bytes: int
    clock: float
    tensor_flops_per_clock: int  # of one SM: dense, 16-bit inputs, float32 accumulation
    fma_flops_per_clock: int  # of one SM, in float32
    dram_bandwidth: float
    l2_bytes_per_clock: int  # an estimate: vendors publish it only for some
    # Of a device in this machine: the driver's `resident_clusters`, by the name of a shipped kernel.
    occupancy: Callable[[str], tuple[int, ...] | None] | None = field(default=None, compare=False, repr=False)

    @property
    def identity(self) -> str:
        """Timings carry over only between GPUs that agree in this."""
        return f"{self.product}, {self.sms} SMs"

    @property
    def tensor_flops(self) -> float:
        return self.sms * self.tensor_flops_per_clock * self.clock

    @property
    def mma_sync_flops_per_clock(self) -> float:
        """Where the tensor cores have a wider instruction, mma.sync cannot keep them fed."""
        return min(self.tensor_flops_per_clock, 2560)


# An architecture is tuned for the first GPU that has it as its target. GeForce cards accumulate in float32
# at half the rate of float16.
_ROWS = (
    # name, product, capability, target, SMs, shared KiB, L2 MiB, GHz, tensor and FMA FLOPs, GB/s, L2 bytes
    ("a100", "NVIDIA A100-SXM4-80GB", (8, 0), "sm_80", 108, 163, 40, 1.41, 2048, 128, 2039, 5120),
    ("rtx3090", "NVIDIA GeForce RTX 3090", (8, 6), "sm_80", 82, 99, 6, 1.695, 512, 256, 936, 2048),
    ("l40s", "NVIDIA L40S", (8, 9), "sm_89", 142, 99, 96, 2.52, 1024, 256, 864, 3072),
    ("rtx4090", "NVIDIA GeForce RTX 4090", (8, 9), "sm_89", 128, 99, 72, 2.52, 512, 256, 1008, 3072),
    ("h100", "NVIDIA H100 80GB HBM3", (9, 0), "sm_90a", 132, 227, 50, 1.83, 4096, 256, 3350, 5120),
    ("h200", "NVIDIA H200", (9, 0), "sm_90a", 132, 227, 50, 1.83, 4096, 256, 4800, 5120),
    ("b200", "NVIDIA B200", (10, 0), "sm_100f", 148, 227, 126, 1.856, 8192, 256, 7700, 10240),
    ("b300", "NVIDIA B300 SXM6 AC", (10, 3), "sm_100f", 148, 227, 126, 1.856, 8192, 256, 8000, 10240),
    ("thor", "NVIDIA Thor", (11, 0), "sm_110f", 20, 227, 32, 1.575, 8192, 256, 273, 1024),
    ("rtx5090", "NVIDIA GeForce RTX 5090", (12, 0), "sm_120f", 170, 99, 96, 2.41, 512, 256, 1792, 4096),
    ("spark", "NVIDIA GB10", (12, 1), "sm_120f", 48, 99, 24, 2.52, 1024, 256, 273, 1152),
)
GPUS = {
    name: Gpu(
        name=name,
        product=product,
        capability=capability,
        target=target,
        family=FAMILIES[capability[0]],
        sms=sms,
        shared_bytes=shared * KIB,
        l2_bytes=l2 * MIB,
        clock=ghz * 1e9,
        tensor_flops_per_clock=tensor,
        fma_flops_per_clock=fma,
        dram_bandwidth=dram * 1e9,
        l2_bytes_per_clock=l2_rate,
    )
    for name, product, capability, target, sms, shared, l2, ghz, tensor, fma, dram, l2_rate in _ROWS
}


# The SMs of each GPC, by family and number of SMs. Chips differ in which SMs are disabled, so the driver
# offers the GPCs that all have, and the other SMs in pairs. SemiAnalysis measured these.
_GPCS = {
    ("wgmma", 132): (18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2),
    ("tcgen05", 148): (20, 20, 20, 18, 18, 18, 18, 10, 2, 2, 2),
}
MOST_CLUSTER_BLOCKS = 8  # that every GPU with clusters can launch


def resident_clusters(gpu: Gpu, blocks_per_sm: int) -> tuple[int, ...]:
    """How many clusters run at once, indexed by their size. Each lies within one GPC."""
    return _resident_clusters(gpu.family, gpu.sms, blocks_per_sm)


@functools.cache
def _resident_clusters(family: str, sms: int, blocks_per_sm: int) -> tuple[int, ...]:
    gpcs = _GPCS.get((family, sms), (*[16] * (sms // 16), sms % 16))
    sizes = range(1, MOST_CLUSTER_BLOCKS + 1)
    return 0, *(sum(gpc * blocks_per_sm // size for gpc in gpcs) for size in sizes)


def capability_of(target: str) -> tuple[int, int]:
    return divmod(int(target.removeprefix("sm_").rstrip("af")), 10)


def with_built_in(described: Iterable[Gpu]) -> dict[str, Gpu]:
    """By name, the described GPUs first."""
    first = {gpu.name: gpu for gpu in described}
    return first | {name: gpu for name, gpu in GPUS.items() if name not in first}


def archs_for(gpus: Iterable[Gpu]) -> dict[str, Arch]:
    """The targets of these GPUs, oldest first."""
    by_target: dict[str, list[Gpu]] = {}
    for gpu in gpus:
        by_target.setdefault(gpu.target, []).append(gpu)
    archs = [
        Arch(name, capability_of(name), some[0].family, max(gpu.shared_bytes for gpu in some), tuple(some))
        for name, some in by_target.items()
    ]
    return {arch.name: arch for arch in sorted(archs, key=lambda arch: arch.capability)}


ARCHS = archs_for(GPUS.values())


def arch_named(name: str, among: Mapping[str, Arch] = ARCHS) -> Arch:
    if name not in among:
        raise UnsupportedError(
            f"unknown architecture {name!r}; choose from {', '.join(among)}, "
            "or describe a GPU of that one in a file and add GPUS=my.toml"
        )
    return among[name]


def gpu_named(name: str, among: Mapping[str, Gpu] = GPUS) -> Gpu:
    if name.lower() not in among:
        raise UnsupportedError(f"unknown GPU {name!r}; choose from {', '.join(among)}")
    return among[name.lower()]


def tuning_target(arch: Arch) -> Gpu:
    return arch.gpus[0]


def best_arch(archs: Iterable[Arch], capability: tuple[int, int]) -> Arch | None:
    """The newest of these that runs on a GPU."""
    fitting = (arch for arch in archs if arch.runs_on(capability))
    return max(fitting, key=lambda arch: (arch.capability, arch.name.endswith("a")), default=None)


def closest_gpu(product: str, capability: tuple[int, int], among: Mapping[str, Gpu] = GPUS) -> Gpu:
    """The row whose rates stand in for a device's: by name if we know it, else by compute capability."""
    squeezed = product.lower().replace(" ", "")

    def distance(gpu: Gpu) -> tuple[int, int, bool, bool]:
        major, minor = gpu.capability
        gaps = abs(major - capability[0]), abs(minor - capability[1])
        return *gaps, gpu.product != product, gpu.name not in squeezed

    return min(among.values(), key=distance)
