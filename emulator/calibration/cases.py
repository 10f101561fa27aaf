"""The peers' kernels that calibrate the emulator, as data: run.py runs them in Triton's environment."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (gives NumPy the names bfloat16 and float8_e4m3fn)
import numpy as np

# Few SMs, so that a persistent kernel goes through several tiles of a small problem.
H100, B200, THOR = "h100:4", "b200:4", "thor:4"


def small_integers(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32).astype(dtype)


@dataclass(frozen=True)
class Matmul:
    """Ragged in m, n and k, and long enough in k to go round the kernel's stages."""

    kernel: str  # "triton_tma", "triton_specialised", "triton_registers", "triton_plain", "cutlass" or "cute"
    dtype: str
    layout: str  # of A, then B: "t" if it is stored transposed. "nt" has both K-major, "tn" neither.
    tile: tuple[int, int, int]
    batch: tuple[int, ...] = (2,)
    whole_tiles: tuple[int, int, int] = (1, 1, 4)
    stages: int = 3
    accumulator: str = "float32"
    gpu: str = H100

    @property
    def model(self):
        return self.gpu.partition(":")[0]

    @property
    def name(self):
        tile = "x".join(map(str, self.tile))
        dtypes = self.dtype if self.accumulator == "float32" else f"{self.dtype}_into_{self.accumulator}"
        return f"{self.kernel}-{self.model}-{dtypes}-{self.layout}-{tile}-rank{len(self.batch) + 2}"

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


@dataclass(frozen=True, kw_only=True)
class GluonMatmul(Matmul):
    """On tcgen05, with accumulators that tcgen05.st fills first. `tile` is that of the whole cluster."""

    kernel: str = "gluon_tensor_memory"
    batch: tuple[int, ...] = ()
    whole_tiles: tuple[int, int, int] = (1, 1, 2)
    gpu: str = B200
    blocks: int = 1
    move: str = "32x32b"  # the shape of tcgen05.ld and st
    a_in_tensor_memory: bool = False

    @property
    def name(self):
        source = "-a_in_tensor_memory" if self.a_in_tensor_memory else ""
        return f"{super().name}-{self.blocks}_blocks-{self.move}{source}"


@dataclass(frozen=True)
class Attention:
    """Weights are clamped scores, and a row's output changes its sign at each tile that has a high score."""

    dtype: str
    tile: tuple[int, int]
    size: int
    gpu: str = B200
    kernel = "triton_attention"

    @property
    def name(self):
        return f"{self.kernel}-{self.dtype}-{self.tile[0]}x{self.tile[1]}x{self.size}"

    def inputs_and_result(self):
        queries, keys = self.tile[0] + 16, 3 * self.tile[1] + 16
        q, k, v = (
            small_integers((rows, self.size), "float32", seed)
            for seed, rows in enumerate((queries, keys, keys))
        )
        total = np.zeros_like(q)
        for first in range(0, keys, self.tile[1]):
            tile = slice(first, first + self.tile[1])
            scores = q @ k[tile].T
            total = np.where(scores.max(1, keepdims=True) > 24, -total, total) + scores.clip(-1, 2) @ v[tile]
        inputs = [x.astype(self.dtype) for x in (q, k, v)]
        return inputs, total.astype(self.dtype if inputs[0].itemsize > 1 else "float16")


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
class RoundedCopy(Copy):
    """A load through a map of tf32, which keeps 11 bits. A quarter of the values lie halfway between two."""

    kernel = "triton_tf32_copy"

    def inputs_and_result(self):
        shape = (2, self.tile[0] + 5, 2 * self.tile[1] + 16)
        random = np.random.default_rng(6)
        significands = random.integers(1 << 12, 1 << 13, shape) / 4 * random.choice([-1, 1], shape)
        scales = 2.0 ** random.integers(-20, 20, shape)
        return [np.float32(significands * scales)], np.float32(np.rint(significands) * scales)


@dataclass(frozen=True)
class Sine:
    """Angles so large that libdevice reduces them with wide integers. The result is rounded to float16."""

    gpu: str = B200
    kernel = name = "triton_sine"

    def inputs_and_result(self):
        angles = np.geomspace(1, 1e30, 128, dtype=np.float32)
        return [angles], np.sin(angles.astype(np.float64)).astype(np.float16)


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


@dataclass(frozen=True)
class Unfold:
    """A convolution's input, tap by tap. No two axes agree in anything, so their order shows."""

    image: tuple[int, ...]
    filter: tuple[int, ...]
    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    channels: int = 64
    dtype: str = "float16"
    fill: str = "zero"
    blocks: int = 1
    gpu: str = H100
    kernel, pixels = "gluon_im2col", 64

    @property
    def name(self):
        stride = "x".join(map(str, self.stride))
        return f"{self.kernel}-stride{stride}-{self.channels}x{self.dtype}-{self.fill}-{self.blocks}blocks"

    @property
    def output(self):
        axes = zip(self.image, self.filter, self.padding, self.stride, self.dilation, strict=True)
        return tuple(
            (size + 2 * pad - (taps - 1) * gap - 1) // step + 1 for size, taps, pad, step, gap in axes
        )

    def inputs_and_result(self):
        images = (
            np.random.default_rng(5).integers(1, 2048, (3, *self.image, self.channels)).astype(self.dtype)
        )
        fill = np.nan if self.fill == "nan" else 0
        padded = np.pad(images, [(pad, pad) for pad in (0, *self.padding, 0)], constant_values=fill)
        taps = []
        for tap in np.ndindex(self.filter):
            axes = zip(np.multiply(tap, self.dilation), self.output, self.stride, strict=True)
            window = [slice(first, first + count * step, step) for first, count, step in axes]
            taps.append(padded[(slice(None), *window)].reshape(-1, self.channels))
        past_the_end = -len(taps[0]) % self.pixels
        return [images], np.pad(taps, [(0, 0), (0, past_the_end), (0, 0)], constant_values=fill)


def _unfolds():
    plane = {"image": (7, 10), "filter": (2, 3), "padding": (1, 3), "dilation": (3, 2)}
    yield Unfold(**plane, stride=(1, 1))
    yield Unfold(**plane, stride=(1, 2), blocks=2)
    for channels in (64, 32, 16, 8):
        yield Unfold(**plane, stride=(2, 3), channels=channels)
    yield Unfold(**plane, stride=(3, 1), channels=4, dtype="float32")
    yield Unfold((50,), (3,), (4,), (2,), (3,), fill="nan")
    yield Unfold((4, 7, 10), (1, 2, 3), (0, 1, 3), (1, 2, 3), (1, 3, 2))


def _copies():
    """Triton swizzles a tile as widely as its rows allow, and rows of 16 bytes not at all."""
    for row_bytes in (128, 64, 32, 16):
        for dtype in ("float16", "float32"):
            for tma in ("load", "store"):
                yield Copy(tma, dtype, (32, row_bytes // np.dtype(dtype).itemsize))
    yield RoundedCopy("load", "float32", (32, 32), B200)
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


def _blackwell():
    """Each type and major with each swizzle, at both heights. Triton has no MN-major tf32."""
    for width, rows in ((64, 128), (32, 64), (16, 64)):
        for layout in ("nt", "tn"):
            for dtype in ("float16", "bfloat16"):
                yield Matmul("triton_tma", dtype, layout, (rows, width, width), batch=(), gpu=B200)
    for layout in ("nt", "tn"):
        yield Matmul("triton_plain", "float16", layout, (128, 64, 64), batch=(), stages=1, gpu=B200)
        yield Matmul("triton_tma", "float8_e4m3fn", layout, (128, 128, 128), batch=(), gpu=B200)
    yield Matmul("triton_tma", "float32", "nt", (128, 64, 32), batch=(), gpu=B200)
    yield Matmul("cute", "float32", "tn", (128, 64, 32), whole_tiles=(1, 1, 1), gpu=B200)
    yield Matmul("triton_tma", "float16", "nt", (128, 64, 64), batch=(), accumulator="float16", gpu=B200)
    yield Matmul("triton_tma", "bfloat16", "nn", (128, 256, 64), batch=(), gpu=THOR)
    yield Matmul("triton_specialised", "float16", "nt", (128, 64, 64), batch=(), gpu=B200)
    yield Matmul("cutlass", "float16", "nt", (256, 256, 64), whole_tiles=(1, 1, 7), gpu=B200)


def _tensor_memory():
    """A from tensor memory, each shape of load and store, and pairs of blocks."""
    yield Attention("float16", (128, 128), 128)
    yield Attention("bfloat16", (128, 64), 64)
    yield Attention("float16", (64, 64), 64)
    for move in ("16x64b", "16x128b", "16x256b"):
        yield GluonMatmul(dtype="float16", layout="nt", tile=(128, 64, 64), move=move)
    yield GluonMatmul(dtype="bfloat16", layout="nn", tile=(256, 128, 64), blocks=2, a_in_tensor_memory=True)
    for layout in ("nt", "tn"):
        for rows in (256, 128):
            yield GluonMatmul(dtype="bfloat16", layout=layout, tile=(rows, 128, 64), blocks=2)
    yield GluonMatmul(dtype="float16", layout="nt", tile=(512, 64, 64), blocks=4)


CASES = [
    *_copies(),
    *_unfolds(),
    *_hopper(),
    *_hopper_operands(),
    *_mma_sync(),
    *_blackwell(),
    *_tensor_memory(),
    Sine(),
]
