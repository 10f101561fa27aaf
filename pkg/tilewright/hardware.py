"""Architectures and GPUs, as data."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.errors import UnsupportedError

KIB, MIB = 1 << 10, 1 << 20
# The driver keeps this much of an SM's shared memory for each block.
RESERVED_SHARED_BYTES = KIB


@dataclass(frozen=True)
class Arch:
    """A compiler target."""

    name: str
    capability: tuple[int, int]
    family: str  # its best tensor-core instruction
    shared_bytes: int  # the most that a block can have on any GPU that runs it

    def __repr__(self) -> str:
        return self.name

    @property
    def short(self) -> str:
        return self.name.replace("_", "")

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """An `a` cubin needs its exact compute capability; the others, the same major and no older."""
        if self.name.endswith("a"):
            return capability == self.capability
        return capability[0] == self.capability[0] and capability >= self.capability


@dataclass(frozen=True)
class Gpu:
    """What the cost model knows of a GPU. Rates are the vendor's peaks, per second."""

    name: str
    product: str  # as the driver names it
    capability: tuple[int, int]
    sms: int
    shared_bytes: int  # the most that a block can have
    l2_bytes: int
    clock: float
    tensor_flops_per_clock: int  # of one SM: dense, 16-bit inputs, float32 accumulation
    dram_bandwidth: float
    l2_bytes_per_clock: int  # an estimate: vendors publish it only for some
    fma_flops_per_clock: int = 256  # of one SM, in float32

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


ARCHS = {
    arch.name: arch
    for arch in (
        Arch("sm_80", (8, 0), "sync", 163 * KIB),
        Arch("sm_89", (8, 9), "sync", 99 * KIB),
        Arch("sm_90a", (9, 0), "wgmma", 227 * KIB),
        Arch("sm_120f", (12, 0), "sync", 99 * KIB),
    )
}

# The first GPU of an architecture's compute capability is the one it is tuned for. GeForce cards
# accumulate in float32 at half the rate of float16.
_ROWS = (
    # name, product, capability, SMs, shared KiB, L2 MiB, GHz, tensor and FMA FLOPs, DRAM GB/s, L2 bytes
    ("a100", "NVIDIA A100-SXM4-80GB", (8, 0), 108, 163, 40, 1.41, 2048, 128, 2039, 5120),
    ("rtx3090", "NVIDIA GeForce RTX 3090", (8, 6), 82, 99, 6, 1.695, 512, 256, 936, 2048),
    ("l40s", "NVIDIA L40S", (8, 9), 142, 99, 96, 2.52, 1024, 256, 864, 3072),
    ("rtx4090", "NVIDIA GeForce RTX 4090", (8, 9), 128, 99, 72, 2.52, 512, 256, 1008, 3072),
    ("h100", "NVIDIA H100 80GB HBM3", (9, 0), 132, 227, 50, 1.83, 4096, 256, 3350, 5120),
    ("h200", "NVIDIA H200", (9, 0), 132, 227, 50, 1.83, 4096, 256, 4800, 5120),
    ("rtx5090", "NVIDIA GeForce RTX 5090", (12, 0), 170, 99, 96, 2.41, 512, 256, 1792, 4096),
)
GPUS = {
    name: Gpu(name, product, cc, sms, shared * KIB, l2 * MIB, ghz * 1e9, tensor, dram * 1e9, l2_rate, fma)
    for name, product, cc, sms, shared, l2, ghz, tensor, fma, dram, l2_rate in _ROWS
}


def arch_named(name: str) -> Arch:
    if name not in ARCHS:
        raise UnsupportedError(f"unknown architecture {name!r}; choose from {', '.join(ARCHS)}")
    return ARCHS[name]


def gpu_named(name: str) -> Gpu:
    if name.lower() not in GPUS:
        raise UnsupportedError(f"unknown GPU {name!r}; choose from {', '.join(GPUS)}")
    return GPUS[name.lower()]


def tuning_target(arch: Arch) -> Gpu:
    return next(gpu for gpu in GPUS.values() if gpu.capability == arch.capability)


def closest_gpu(product_name: str, capability: tuple[int, int]) -> Gpu:
    """The row whose rates stand in for a device's: by name if we know it, else by compute capability."""
    squeezed = product_name.lower().replace(" ", "")

    def distance(gpu: Gpu) -> tuple[int, int, bool]:
        major, minor = gpu.capability
        return abs(major - capability[0]), abs(minor - capability[1]), gpu.name not in squeezed

    return min(GPUS.values(), key=distance)
