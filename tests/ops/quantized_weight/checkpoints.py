"""Random checkpoints of each format, with their values worked out from the format's definition."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import tilewright as tw

BFLOAT16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Checkpoint(NamedTuple):
    constructor: str
    arrays: tuple
    values: np.ndarray

    def load(self, device):
        arrays = (tw.asarray(array, device=device.ordinal) for array in self.arrays)
        return getattr(tw.QuantizedWeight, self.constructor)(*arrays)


def words(nibbles, axis, order=(0, 1, 2, 3, 4, 5, 6, 7)):
    """Each eight along the axis become an int32."""
    last = np.moveaxis(nibbles, axis, -1).astype(np.uint32)
    last = np.pad(last, [(0, 0)] * (last.ndim - 1) + [(0, -last.shape[-1] % 8)])
    packed = sum(last[..., at::8] << np.uint32(4 * place) for place, at in enumerate(order))
    return np.ascontiguousarray(np.moveaxis(packed, -1, axis)).view(np.int32)


def pairs(nibbles):
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).astype(np.uint8)


def spread(by_group, group, k):
    return by_group.astype(np.float64).repeat(group, -1)[..., :k]


def _int4(rng, shape, group, dtype, symmetric=False):
    k = shape[-1]
    group = group or k
    groups = (*shape[:-1], -(-k // group))
    codes, scales = rng.integers(16, size=shape), rng.uniform(-0.03, 0.03, groups).astype(dtype)
    zeros = np.full(groups, 8) if symmetric else rng.integers(16, size=groups)
    return codes, scales, zeros, (codes - spread(zeros, group, k)) * spread(scales, group, k)


def awq(rng, shape, group=128):
    codes, scales, zeros, values = _int4(rng, shape, group, np.float16)
    codes, zeros = (words(one.swapaxes(-1, -2), -1, (0, 2, 4, 6, 1, 3, 5, 7)) for one in (codes, zeros))
    return Checkpoint("from_awq", (codes, zeros, scales.swapaxes(-1, -2)), values)


def gptq(rng, shape, group=32):
    codes, scales, zeros, values = _int4(rng, shape, group, np.float16)
    zeros = (words(zeros.swapaxes(-1, -2), -1).view(np.uint32) - np.uint32(0x11111111)).view(np.int32)
    return Checkpoint(
        "from_gptq", (words(codes.swapaxes(-1, -2), -2), zeros, scales.swapaxes(-1, -2)), values
    )


def symmetric(rng, shape, group=128):
    codes, scales, _, values = _int4(rng, shape, group, BFLOAT16, symmetric=True)
    return Checkpoint("from_compressed_tensors", (words(codes, -1), scales), values)


def asymmetric(rng, shape, group=None):
    codes, scales, zeros, values = _int4(rng, shape, group, np.float32)
    return Checkpoint("from_compressed_tensors", (words(codes, -1), scales, words(zeros, -2)), values)


def mxfp4(rng, shape):
    codes, scales = rng.integers(16, size=shape), rng.integers(118, 124, (*shape[:-1], shape[-1] // 32))
    arrays = pairs(codes).reshape(*scales.shape, 16), scales.astype(np.uint8)
    return Checkpoint("from_mxfp4", arrays, E2M1[codes] * spread(2.0 ** (scales - 127), 32, shape[-1]))


def nvfp4(rng, shape):
    codes, factors = rng.integers(16, size=shape), rng.uniform(5e-5, 1e-4, shape[:-1]).astype(np.float32)
    scales = rng.uniform(0, 448, (*shape[:-1], shape[-1] // 16)).astype(E4M3)
    values = E2M1[codes] * spread(scales, 16, shape[-1]) * factors[..., None]
    return Checkpoint("from_nvfp4", (pairs(codes), scales, factors), values)


def _fp8_codes(rng, shape):
    return (100 * rng.standard_normal(shape)).clip(-448, 448).astype(E4M3)


def fp8_blocks(rng, shape):
    *experts, n, k = shape
    codes = _fp8_codes(rng, shape)
    scales = rng.uniform(2e-4, 1e-3, (*experts, -(-n // 128), -(-k // 128))).astype(np.float32)
    values = codes.astype(np.float64) * spread(scales.repeat(128, -2)[..., :n, :], 128, k)
    return Checkpoint("from_fp8", (codes, scales), values)


def fp8_rows(rng, shape):
    codes, scales = _fp8_codes(rng, shape), rng.uniform(2e-4, 1e-3, (*shape[:-1], 1)).astype(BFLOAT16)
    return Checkpoint("from_fp8", (codes, scales), codes.astype(np.float64) * scales.astype(np.float64))


# With what N and K must be multiples of.
UNITS = {
    awq: (8, 128),
    gptq: (8, 32),
    symmetric: (1, 128),
    asymmetric: (1, 8),
    mxfp4: (1, 32),
    nvfp4: (1, 16),
    fp8_blocks: (1, 1),
    fp8_rows: (1, 1),
}
FORMATS = tuple(UNITS)


def random_shape(rng, format, n=200, k=600):
    return tuple(
        unit * int(rng.integers(1, most // unit + 1))
        for unit, most in zip(UNITS[format], (n, k), strict=True)
    )
