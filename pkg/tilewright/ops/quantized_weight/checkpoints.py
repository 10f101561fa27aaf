"""What each kind of checkpoint must hold, and where in its arrays a row's codes, scales and zeros lie."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

from tilewright.core import quantized
from tilewright.core.quantized import GROUP_SIZES, NIBBLE_ORDER, PANEL, WHOLE_ROW, Quantized
from tilewright.core.tile import ceil_div
from tilewright.dtypes import FLOAT8_E8M0, FLOAT32
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.runtime.arrays.tensor import Tensor

MX_GROUP, NV_GROUP, FP8_BLOCK = 32, 16, PANEL
GPTQ_V1_OFFSET = 0x11111111
# The kernels count their blocks, and the bytes of a panel, in 31 bits.
MAX_WEIGHTS, MAX_SIDE = 1 << 34, 1 << 24

_FLOATS = "float16", "bfloat16", "float32"
_WORDS = "int32", "uint32"
_E8M0 = "uint8", FLOAT8_E8M0.name


class Nibbles(NamedTuple):
    """How an array's elements hold values of four bits."""

    packs_rows: bool = False  # and not columns
    order: tuple[int, ...] = tuple(range(8))  # which value each nibble is, from the lowest on
    addend: int = 0  # to a whole element, before it is taken apart


class Checkpoint(NamedTuple):
    """How to read arrays that are viewed as `[experts, rows, columns]`."""

    dtype: Quantized
    codes: Nibbles = Nibbles()
    zeros: Nibbles = Nibbles(packs_rows=True)
    block_rows: int = 1  # that share their scales
    half_rows: int = 0  # if blocks count afresh from that row


class Stored(NamedTuple):
    checkpoint: Checkpoint
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    factors: Tensor | None = None


class _Expectation:
    """Words errors for one format. The array of codes comes first, and says whether there are experts."""

    def __init__(self, title: str, name: str, codes: Tensor, axes: str, *dtypes: str) -> None:
        self._title, rank = title, axes.count(",") + 1
        if codes.ndim not in (rank, rank + 1) or codes.dtype not in dtypes:
            self.refuse(name, codes, f"{dtypes[0]} [{axes}], or [E, {axes}] for experts")
        if 0 in codes.shape:
            raise ShapeError(f"{name} is {codes.shape}; {title} weights cannot be empty")
        self.experts = codes.shape[:-rank]

    def refuse(self, name: str, array: Tensor, expected: str) -> NoReturn:
        raise ShapeError(f"{name} is {array.dtype} {array.shape}; in {self._title} it must be {expected}")

    def require(self, name: str, array: Tensor, dtypes: tuple[str, ...], axes: str, *sizes: int) -> Tensor:
        """Gives it with an axis of experts."""
        if array.dtype not in dtypes or array.shape != (*self.experts, *sizes):
            expected = f"[{'E, ' * len(self.experts)}{axes}], here {(*self.experts, *sizes)}"
            self.refuse(name, array, f"{' or '.join(dtypes)} {expected}")
        return self.stacked(array)

    def stacked(self, array: Tensor) -> Tensor:
        return array if self.experts else array[None]

    def by_row(self, array: Tensor, n: int) -> Tensor | None:
        """As `[E or 1, N or 1, 1]`, if it has one value for all, for each matrix or for each row."""
        lead, shape = self.experts, array.shape
        if all(size == 1 for size in shape):
            return array[(*[0] * array.ndim, None, None, None)]
        if shape not in (lead, (*lead, 1), (*lead, 1, 1), (*lead, n), (*lead, n, 1)):
            return None
        array = self.stacked(array)
        return array[(..., *[None] * (3 - array.ndim))]

    def groups(self, name: str, scales: Tensor, axis: int, axes: str) -> int:
        if scales.ndim != len(self.experts) + 2 or not scales.shape[axis]:
            self.refuse(name, scales, f"[{'E, ' * len(self.experts)}{axes}]")
        return scales.shape[axis]

    def group_size(self, name: str, scales: Tensor, k: int, groups: int, may_be_ragged: bool = True) -> int:
        """The last group may be short. But groups that would divide K evenly are taken to."""
        size = next((size for size in GROUP_SIZES if ceil_div(k, size) == groups), None)
        if groups == 1:
            return WHOLE_ROW
        if size is None or (k % size and not may_be_ragged):
            raise ShapeError(
                f"{name} is {scales.shape}, which makes {groups} groups of a K of {k}, so a group size of "
                f"{k / groups:g}; in {self._title} it must be 16, 32, 64, 128 or a whole row"
            )
        return size

    def dtype(
        self, format: str, n: int, k: int, group_size: int, scales: Tensor, *flags: str | None
    ) -> Quantized:
        shape = (*self.experts, n, k)
        require_size(shape)
        return Quantized.of(format, shape, group_size, scales._layout.dtype, *flags)


def require_size(shape: tuple[int, ...]) -> None:
    *experts, n, k = shape
    if max(shape) > MAX_SIDE or max(experts, default=1) * (n + 16) * (k + PANEL) > MAX_WEIGHTS:
        raise UnsupportedError(
            f"the weights are {shape}; a QuantizedWeight holds at most 2^34, and 2^24 along an axis"
        )


def awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Stored:
    expected = _Expectation("AWQ", "qweight", qweight, "K, N/8", *_WORDS)
    k, n = qweight.shape[-2], 8 * qweight.shape[-1]
    along_n = Nibbles(packs_rows=True, order=NIBBLE_ORDER)
    return _by_columns(expected, n, k, qweight, qzeros, scales, along_n, along_n)


def gptq(qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None, v2: bool) -> Stored:
    expected = _Expectation("GPTQ", "qweight", qweight, "K/8, N", *_WORDS)
    k, n = 8 * qweight.shape[-2], qweight.shape[-1]
    if type(v2) is not bool:
        raise ShapeError(f"v2 must be True or False, not {v2!r}")
    # Version 1 subtracted ones from whole words, so a zero of 0 has borrowed from its neighbour.
    zeros = Nibbles(packs_rows=True, addend=0 if v2 else GPTQ_V1_OFFSET)
    stored = _by_columns(expected, n, k, qweight, qzeros, scales, Nibbles(), zeros, g_idx is not None)
    if g_idx is not None:
        _require_groups_in_order(expected, g_idx, k, stored.checkpoint.dtype.group_size or k)
    return stored


def _by_columns(
    expected: _Expectation,
    n: int,
    k: int,
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    codes: Nibbles,
    zeros: Nibbles,
    names_groups: bool = False,
) -> Stored:
    """AWQ and GPTQ store the transpose."""
    groups = expected.groups("scales", scales, -2, "K/G, N")
    by_group = expected.require("scales", scales, _FLOATS, "K/G, N", groups, n)
    group_size = expected.group_size("scales", scales, k, groups, names_groups or k % groups != 0)
    qzeros = expected.require("qzeros", qzeros, _WORDS, "K/G, N/8", groups, ceil_div(n, 8))
    dtype = expected.dtype("int4", n, k, group_size, scales, quantized.ZEROS)
    return Stored(Checkpoint(dtype, codes, zeros), expected.stacked(qweight).mT, by_group.mT, qzeros.mT)


def _require_groups_in_order(expected: _Expectation, g_idx: Tensor, k: int, group_size: int) -> None:
    import numpy as np

    if g_idx.shape != (k,) or g_idx.dtype not in (*_WORDS, "int64"):
        expected.require("g_idx", g_idx, ("int32", "int64"), "K", k)
    given = g_idx.numpy().reshape(-1, k)
    if len(strays := np.argwhere(given != np.arange(k) // group_size)):
        matrix, at = strays[0]
        raise UnsupportedError(
            f"g_idx is {given[matrix, at]} at k = {at}; GPTQ's groups must be in order, k // {group_size}, "
            "and a checkpoint that was made with desc_act=True has them shuffled"
        )


def compressed_tensors(
    weight_packed: Tensor, weight_scale: Tensor, weight_zero_point: Tensor | None
) -> Stored:
    expected = _Expectation("compressed-tensors int4", "weight_packed", weight_packed, "N, K/8", *_WORDS)
    n, k = weight_packed.shape[-2], 8 * weight_packed.shape[-1]
    groups = expected.groups("weight_scale", weight_scale, -1, "N, K/G")
    scales = expected.require("weight_scale", weight_scale, _FLOATS, "N, K/G", n, groups)
    group_size = expected.group_size("weight_scale", weight_scale, k, groups, k % groups != 0)
    zeros, flag = weight_zero_point, None
    if zeros is not None:
        zeros = expected.require("weight_zero_point", zeros, _WORDS, "N/8, K/G", ceil_div(n, 8), groups)
        flag = quantized.ZEROS
    dtype = expected.dtype("int4", n, k, group_size, scales, flag)
    return Stored(Checkpoint(dtype), expected.stacked(weight_packed), scales, zeros)


def mxfp4(blocks: Tensor, scales: Tensor) -> Stored:
    expected = _Expectation("MXFP4", "blocks", blocks, "N, K/32, 16", "uint8")
    n, groups, _ = blocks.shape[-3:]
    blocks = expected.require("blocks", blocks, ("uint8",), "N, K/32, 16", n, groups, MX_GROUP // 2)
    scales = expected.require("scales", scales, _E8M0, "N, K/32", n, groups)
    return Stored(Checkpoint(expected.dtype("mxfp4", n, groups * MX_GROUP, MX_GROUP, scales)), blocks, scales)


def nvfp4(weight: Tensor, weight_scale: Tensor, global_scale: Tensor) -> Stored:
    expected = _Expectation("NVFP4", "weight", weight, "N, K/2", "uint8")
    n, k = weight.shape[-2], 2 * weight.shape[-1]
    if k % NV_GROUP:
        expected.refuse("weight", weight, f"[N, K/2], with K a multiple of {NV_GROUP}")
    scales = expected.require("weight_scale", weight_scale, ("float8_e4m3fn",), "N, K/16", n, k // NV_GROUP)
    factors = expected.by_row(global_scale, n)
    if factors is None or global_scale._layout.dtype is not FLOAT32:
        expected.refuse("global_scale", global_scale, f"float32: one value, or {(*expected.experts, n)}")
    flag = quantized.ROW_FACTORS if factors.shape[1] > 1 else None
    dtype = expected.dtype("nvfp4", n, k, NV_GROUP, scales, flag)
    return Stored(Checkpoint(dtype), expected.stacked(weight), scales, factors=factors)


def fp8(weight: Tensor, scale: Tensor) -> Stored:
    expected = _Expectation("fp8", "weight", weight, "N, K", "float8_e4m3fn")
    (n, k), codes = weight.shape[-2:], expected.stacked(weight)
    blocks = (*expected.experts, ceil_div(n, FP8_BLOCK), ceil_div(k, FP8_BLOCK))
    # An expert's gate and up may have been quantised apart, and stacked since.
    has_halves = bool(expected.experts) and n % 2 == 0 and n // 2 % FP8_BLOCK != 0
    halves = (*blocks[:-2], 2 * ceil_div(n // 2, FP8_BLOCK), blocks[-1]) if has_halves else None
    by_row, groups = expected.by_row(scale, n), (*expected.experts, n, blocks[-1])
    if scale.dtype not in (*_FLOATS, *_E8M0) or (
        by_row is None and scale.shape not in (blocks, halves, groups)
    ):
        forms = f"one value, {(*expected.experts, n)} for rows, or {blocks} for blocks of 128x128"
        expected.refuse("scale", scale, f"float32, bfloat16, float16 or float8_e8m0fnu: {forms}")

    if by_row is not None:
        return Stored(Checkpoint(expected.dtype("fp8", n, k, WHOLE_ROW, scale)), codes, by_row)
    if scale.shape == blocks:
        flags = quantized.BLOCKS, quantized.MAYBE_HALVES if blocks == halves else None
        checkpoint = Checkpoint(expected.dtype("fp8", n, k, FP8_BLOCK, scale, *flags), block_rows=FP8_BLOCK)
    else:
        checkpoint = Checkpoint(expected.dtype("fp8", n, k, FP8_BLOCK, scale))
        if scale.shape != groups:
            checkpoint = checkpoint._replace(block_rows=FP8_BLOCK, half_rows=n // 2)
    return Stored(checkpoint, codes, expected.stacked(scale))
