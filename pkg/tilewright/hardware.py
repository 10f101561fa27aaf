"""Architectures and GPUs, as data."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.errors import UnsupportedError

KIB, MIB = 1 << 10, 1 << 20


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
    l2_bytes_per_clock: int

    @property
    def identity(self) -> str:
        """Timings carry over only between GPUs that agree in this."""
        return f"{self.product}, {self.sms} SMs"

    @property
    def tensor_flops(self) -> float:
        return self.sms * self.tensor_flops_per_clock * self.clock


ARCHS = {arch.name: arch for arch in (Arch("sm_90a", (9, 0), "wgmma", 227 * KIB),)}

# The first GPU that an architecture runs on is the one it is tuned for.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("h100", "NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * KIB, 50 * MIB, 1.83e9, 4096, 3.35e12, 5120),
        Gpu("h200", "NVIDIA H200", (9, 0), 132, 227 * KIB, 50 * MIB, 1.83e9, 4096, 4.8e12, 5120),
    )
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
