"""The peers' kernels that calibrate the emulator, as data: run.py runs them in Triton's environment."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (gives NumPy the names bfloat16 and float8_e4m3fn)
import numpy as np

# Few SMs, so that a persistent kernel goes through several tiles of a small problem.
H100 = "h100:4"


def small_integers(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32).astype(dtype)


@dataclass(frozen=True)
class Matmul:
    """Ragged in m, n and k, and long enough in k to go round the kernel's stages."""

    kernel: str  # "triton_tma", "triton_registers", "triton_plain" or "cutlass"
    dtype: str
    layout: str  # of A, then B: "t" if it is stored transposed. "nt" has both K-major, "tn" neither.
    tile: tuple[int, int, int]
    batch: tuple[int, ...] = (2,)
    whole_tiles: tuple[int, int, int] = (1, 1, 4)
    stages: int = 3
    accumulator: str = "float32"
    gpu: str = H100

    @property
    def name(self):
        tile = "x".join(map(str, self.tile))
        dtypes = self.dtype if self.accumulator == "float32" else f"{self.dtype}_into_{self.accumulator}"
        model = self.gpu.partition(":")[0]
        return f"{self.kernel}-{model}-{dtypes}-{self.layout}-{tile}-rank{len(self.batch) + 2}"

    def inputs_and_result(self):
        m, n, k = (side * count + 16 for side, count in zip(self.tile, self.whole_tiles, strict=True))
        a = small_integers((*self.batch, m, k), self.dtype, seed=1)
        b = small_integers((*self.batch, k, n), self.dtype, seed=2)
        result = a.astype(np.float32) @ b.astype(np.float32)
        result = result.astype(self.dtype if a.itemsize > 1 else "float16")
        if self.kernel == "triton_registers":
            result = result.T
        stored = [
            x.swapaxes(-1, -2) if mark == "t" else x for x, mark in zip((a, b), self.layout, strict=True)
        ]
        return stored, result


@dataclass(frozen=True)
class Copy:
    """TMA on one side of shared memory, and ordinary loads or stores on the other."""

    tma: str  # "load" or "store"
    dtype: str
    tile: tuple[int, int]
    gpu: str = H100
    kernel = "triton_copy"

    @property
    def name(self):
        return f"{self.kernel}-tma_{self.tma}-{self.dtype}-{self.tile[0]}x{self.tile[1]}"

    def inputs_and_result(self):
        shape = (2, self.tile[0] + 5, 2 * self.tile[1] + 16)
        values = np.random.default_rng(3).integers(-256, 257, shape).astype(np.float32).astype(self.dtype)
        return [values], values


@dataclass(frozen=True)
class Multicast:
    """Tiles with rows of 128 bytes, each loaded once for two blocks."""

    dtype: str
    gpu: str = H100
    kernel = "gluon_multicast"

    @property
    def name(self):
        return f"{self.kernel}-{self.dtype}"

    @property
    def tile(self):
        return 32, 128 // np.dtype(self.dtype).itemsize

    def inputs_and_result(self):
        shape = (self.tile[0] + 21, 2 * self.tile[1] + 16)
        values = np.random.default_rng(4).integers(0, 128, shape).astype(self.dtype)
        return [values], values


def _copies():
    """Triton swizzles a tile as widely as its rows allow, and rows of 16 bytes not at all."""
    for row_bytes in (128, 64, 32, 16):
        for dtype in ("float16", "float32"):
            for tma in ("load", "store"):
                yield Copy(tma, dtype, (32, row_bytes // np.dtype(dtype).itemsize))
    yield from map(Multicast, ("uint8", "float16", "float32"))


def _hopper():
    """Each 16-bit type and major, with swizzles of 128, 64 and 32 bytes; then tiles of a useful size."""
    for width in (64, 32, 16):
        for layout in ("nt", "tn"):
            yield Matmul("triton_plain", "float16", layout, (64, width, width), stages=1)
            yield Matmul("triton_tma", "float16", layout, (64, width, width))
            yield Matmul("triton_tma", "bfloat16", layout, (64, width, width))
    yield Matmul("triton_tma", "float16", "nt", (128, 256, 64), batch=())
    yield Matmul("triton_tma", "bfloat16", "nn", (128, 256, 64), batch=())
    yield Matmul("triton_tma", "float16", "nn", (64, 128, 64), batch=(2, 3))
    yield Matmul("cutlass", "float16", "nt", (128, 256, 64), whole_tiles=(1, 1, 5))


def _hopper_operands():
    """wgmma's other types, and A from registers. Only 16-bit operands can be MN-major."""
    yield Matmul("triton_tma", "float16", "nt", (64, 64, 64), accumulator="float16")
    for dtype, tile_k in (("float32", 32), ("float8_e4m3fn", 128)):
        yield Matmul("triton_tma", dtype, "nt", (64, 64, tile_k))
    for dtype, tile_k in (("float16", 64), ("bfloat16", 64), ("float32", 32)):
        yield Matmul("triton_registers", dtype, "nt", (64, 64, tile_k), batch=())


def _mma_sync():
    """cp.async, ldmatrix with and without .trans, and mma.sync; and TMA as sm_120 has it."""
    for dtype, layout in (("float16", "nt"), ("float16", "tn"), ("bfloat16", "nn"), ("float32", "nt")):
        yield Matmul("triton_plain", dtype, layout, (64, 64, 32), gpu="a100")
    yield Matmul("triton_tma", "float16", "nt", (64, 64, 32), accumulator="float16", gpu="rtx5090")
    for layout in ("nt", "nn"):  # tiles this small need ldmatrix.x2
        yield Matmul("triton_plain", "float16", layout, (16, 32, 16), gpu="a100")
    yield Matmul("triton_plain", "float8_e4m3fn", "nt", (64, 64, 64), gpu="l40s")
    for dtype, layout in (("float16", "nn"), ("float8_e4m3fn", "nt")):
        yield Matmul("triton_tma", dtype, layout, (64, 64, 64), gpu="rtx5090")


CASES = [*_copies(), *_hopper(), *_hopper_operands(), *_mma_sync()]
