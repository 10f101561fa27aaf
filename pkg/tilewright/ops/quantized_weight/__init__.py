"""tw.QuantizedWeight."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from tilewright.config import Config
from tilewright.core import quantized
from tilewright.core.arguments import Address
from tilewright.core.hints import AnyArray, ArrayLike, DTypeLike, StreamLike
from tilewright.core.layout import Layout
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import as_matrices
from tilewright.core.quantized import PackedWeight, Quantized
from tilewright.dtypes import BFLOAT16, FLOAT32, FLOAT_DTYPES, as_dtype
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.gemm.dequantize import DequantizeProblem
from tilewright.ops.quantized_weight import checkpoints
from tilewright.ops.quantized_weight.checkpoints import Stored
from tilewright.ops.quantized_weight.quantize import checkpoint_for, layouts_for, quantize
from tilewright.ops.quantized_weight.repack import repack
from tilewright.runtime.arrays import creation, foreign
from tilewright.runtime.arrays.tensor import Tensor, ready
from tilewright.runtime.eager import eager
from tilewright.runtime.op import Op

# With this scale, MXFP4's largest code is the last that fits float16.
_LARGEST_FLOAT16_SCALE = 2.0**13


class QuantizedWeight(PackedWeight):
    """Weights of 4 or 8 bits, for `linear`, `gated_linear`, `grouped_matmul` and `moe`.

    Make one from a checkpoint's arrays, exactly as they are stored. Each may have a leading axis of experts.
    They are repacked once, on the GPU, and are not needed afterwards. That waits, so the weights are ready
    for any stream. They stay on that GPU, or on GPU 0 if the arrays were the host's. But weights that are
    made from torch's CPU tensors stay in such a tensor, as a model's others do.

    In the shapes below the weights are `[N, K]`, and G of a row share a scale. G is 16, 32, 64, 128 or the
    whole row. A wrong shape, dtype or group size raises `ShapeError`.

    Example:
        >>> weight = tw.QuantizedWeight.quantize(tw.zeros((32, 256), "bfloat16"), "int4")
        >>> tw.linear(tw.zeros((4, 256), "bfloat16"), weight).shape
        (4, 32)
    """

    def __init__(self, *_: object) -> None:
        raise ShapeError("make a tw.QuantizedWeight with one of its from_ methods, or with quantize")

    @classmethod
    def _over(cls, data: Any, dtype: Quantized) -> QuantizedWeight:
        self = object.__new__(cls)
        PackedWeight.__init__(self, data, dtype)
        return self

    @classmethod
    @eager
    def from_awq(cls, qweight: ArrayLike, qzeros: ArrayLike, scales: ArrayLike) -> QuantizedWeight:
        """Repacks AWQ's int4 weights, in its GEMM layout. Each is `(code - zero) * scale`.

        Args:
            qweight: int32 `[K, N/8]`.
            qzeros: int32 `[K/G, N/8]`.
            scales: `[K/G, N]`, in float16, bfloat16 or float32.

        Returns:
            The weights, whose format is "int4".
        """
        return _repacked(checkpoints.awq, qweight=qweight, qzeros=qzeros, scales=scales)

    @classmethod
    @eager
    def from_gptq(
        cls,
        qweight: ArrayLike,
        qzeros: ArrayLike,
        scales: ArrayLike,
        g_idx: ArrayLike | None = None,
        *,
        v2: bool = False,
    ) -> QuantizedWeight:
        """Repacks GPTQ's int4 weights. Each is `(code - zero) * scale`.

        Args:
            qweight: int32 `[K/8, N]`.
            qzeros: int32 `[K/G, N/8]`.
            scales: `[K/G, N]`, in float16, bfloat16 or float32.
            g_idx: The group of each k. It must be `k // G`, or the call raises `UnsupportedError`.
            v2: Whether the checkpoint's format is "gptq_v2". Version 1 stores each zero less one.

        Returns:
            The weights, whose format is "int4".
        """
        arrays = {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}
        return _repacked(lambda *views: checkpoints.gptq(*views, v2), **arrays)  # type: ignore[call-arg]

    @classmethod
    @eager
    def from_compressed_tensors(
        cls, weight_packed: ArrayLike, weight_scale: ArrayLike, weight_zero_point: ArrayLike | None = None
    ) -> QuantizedWeight:
        """Repacks the int4 weights of compressed-tensors. Each is `(code - zero) * scale`.

        Args:
            weight_packed: int32 `[N, K/8]`.
            weight_scale: `[N, K/G]`, in float16, bfloat16 or float32.
            weight_zero_point: int32 `[N/8, K/G]`, if they are asymmetric. Otherwise each zero is 8.

        Returns:
            The weights, whose format is "int4".
        """
        arrays = {"weight_packed": weight_packed, "weight_scale": weight_scale}
        return _repacked(checkpoints.compressed_tensors, **arrays, weight_zero_point=weight_zero_point)

    @classmethod
    @eager
    def from_mxfp4(cls, blocks: ArrayLike, scales: ArrayLike) -> QuantizedWeight:
        """Repacks MXFP4 weights, as gpt-oss has them. Each is `e2m1 * 2 ** (scale - 127)`.

        Args:
            blocks: uint8 `[N, K/32, 16]`, with each even k in a low nibble.
            scales: uint8 or float8_e8m0fnu `[N, K/32]`. A scale of 255 is NaN.

        Returns:
            The weights, whose format is "mxfp4".
        """
        return _repacked(checkpoints.mxfp4, blocks=blocks, scales=scales)

    @classmethod
    @eager
    def from_nvfp4(
        cls, weight: ArrayLike, weight_scale: ArrayLike, global_scale: ArrayLike | float
    ) -> QuantizedWeight:
        """Repacks NVFP4 weights. Each is `e2m1 * scale * global_scale`.

        Args:
            weight: uint8 `[N, K/2]`, with each even k in a low nibble.
            weight_scale: float8_e4m3fn `[N, K/16]`.
            global_scale: float32: one value, one for each expert or one for each row. It is ModelOpt's
                `weight_scale_2`, and the reciprocal of compressed-tensors' `weight_global_scale`.

        Returns:
            The weights, whose format is "nvfp4".
        """
        return _repacked(
            checkpoints.nvfp4, weight=weight, weight_scale=weight_scale, global_scale=global_scale
        )

    @classmethod
    @eager
    def from_fp8(cls, weight: ArrayLike, scale: ArrayLike | float) -> QuantizedWeight:
        """Repacks fp8 weights. Each is `code * scale`.

        Args:
            weight: float8_e4m3fn `[N, K]`.
            scale: One value, one for each expert, one for each row, or `[ceil(N/128), ceil(K/128)]` for
                blocks, as `weight_scale_inv` is; or `[N, ceil(K/128)]`. The two halves of an expert's rows
                may each have blocks of their own. It is float32, bfloat16, float16, e8m0, or e8m0's bytes.

        Returns:
            The weights, whose format is "fp8".
        """
        return _repacked(checkpoints.fp8, weight=weight, scale=scale)

    @classmethod
    @eager
    def quantize(cls, weight: ArrayLike, format: str, *, group_size: int | None = 128) -> QuantizedWeight:
        """Rounds each weight to the nearest code, under the scale that its group's largest magnitude needs.

        Args:
            weight: `[N, K]` or `[E, N, K]`, in float16, bfloat16 or float32.
            format: "int4", which is symmetric; "mxfp4"; "nvfp4", with a global scale for each row; or "fp8".
            group_size: For int4, 16, 32, 64 or 128. For fp8, 128 gives blocks of 128x128. For either, None
                gives a scale for each row. MXFP4's groups are always of 32, and NVFP4's of 16.

        Returns:
            The weights in that format.
        """

        def rounded(view: Tensor) -> Stored:
            checkpoint = checkpoint_for(view._layout, format, group_size)
            codes, scales, factors = (
                layout and creation.empty(layout.shape, layout.dtype, view.device)
                for layout in layouts_for(checkpoint)
            )
            assert codes is not None and scales is not None
            quantize(view, codes, scales, factors, checkpoint=checkpoint)
            return Stored(checkpoint, codes, scales, factors=factors)

        return _repacked(rounded, weight=weight)

    @property
    def shape(self) -> tuple[int, ...]:
        """`[N, K]`, or `[E, N, K]`."""
        return self._dtype.shape

    @property
    def format(self) -> str:
        """One of "int4", "mxfp4", "nvfp4" and "fp8"."""
        return self._dtype.format

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self._dtype.storage.size

    @property
    def packing(self) -> str:
        """Names the layout of its bytes, as "int4_4096x4096_g128_f16+zeros" does."""
        return self._name

    def tobytes(self) -> bytes:
        """Copies it to the host, for a program that calls the functions of `python -m tilewright export`.

        Returns:
            Its `nbytes` bytes, which suit an exported function of this release that has the same `packing`.
        """
        return bytes(creation.asarray(self._data).numpy().tobytes())

    def __repr__(self) -> str:
        groups = f"groups of {self._dtype.group_size}" if self._dtype.group_size else "a scale for each row"
        return f"tw.QuantizedWeight({self.format} {self.shape}, {groups})"

    def dequantize(
        self, dtype: DTypeLike = "float32", *, out: ArrayLike | None = None, stream: StreamLike = None
    ) -> AnyArray:
        """Gives its values, each computed in float32 and then rounded.

        Args:
            dtype: float16, bfloat16 or float32.
            out: An array of its shape and that dtype to write to.
            stream: Where to queue the launch; by default the current stream of its framework.

        Returns:
            `out`, or else a new array: a torch tensor if it was made from those, and otherwise a `tw.Tensor`.
        """
        return dequantize(self, dtype, out=out, stream=stream)


def _repacked(read: Callable[..., Stored], **arrays: Any) -> QuantizedWeight:
    """`read` is given each array on the GPU."""
    optional = ("g_idx", "weight_zero_point")
    given = {name: x for name, x in arrays.items() if not (x is None and name in optional)}
    numbers = [name for name in ("scale", "global_scale") if type(given.get(name)) in (int, float)]
    places = {name: foreign.locate(name, x) for name, x in given.items() if name not in numbers}
    first, *others = [name for name, place in places.items() if place is not None] or [""]
    device = places.get(first) or 0
    if stray := next((name for name in others if places[name] != device), None):
        raise ShapeError(f"{first} is on device {device} and {stray} is on {places[stray]}; move them to one")
    views = {
        name: creation.asarray(x, FLOAT32 if name in numbers else None, device) for name, x in given.items()
    }

    checkpoint, codes, scales, zeros, factors = read(*map(views.get, arrays))
    dtype, like = checkpoint.dtype, next(filter(foreign.is_torch, given.values()), None)
    data = _allocate(dtype.storage, device, like is not None and bool(first))
    packed = creation.asarray(data, device=device)
    repack(codes, scales, zeros, factors, packed, checkpoint=checkpoint)
    ready(packed)
    if like is not None and not first:
        data = sys.modules["torch"].from_numpy(packed.numpy())
    if dtype.format == "mxfp4" and _is_wide(packed, dtype):
        dtype = Quantized.of(dtype.format, dtype.shape, dtype.group_size, dtype.scale_dtype, quantized.WIDE)
    return QuantizedWeight._over(data, dtype)


def _allocate(layout: Layout, device: int, in_torch: bool) -> Any:
    if not in_torch:
        return creation.empty(layout.shape, layout.dtype, device)
    torch = sys.modules["torch"]
    return torch.empty(layout.shape, dtype=torch.uint8, device=torch.device("cuda", device))


def _is_wide(packed: Tensor, dtype: Quantized) -> bool:
    """A row's factor is its largest scale."""
    factors = Layout(BFLOAT16, (dtype.matrices, dtype.rows), (dtype.matrix_bytes // BFLOAT16.size, 1))
    largest = packed._view(factors, dtype.factors_offset).numpy().astype("float32")
    return bool((largest > _LARGEST_FLOAT16_SCALE).any())


def dequantize(
    weight: PackedWeight,
    dtype: DTypeLike,
    *,
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    return DEQUANTIZE.run((weight,), (dtype, config), out, stream)


def _results(weight: Operand, dtype: DTypeLike) -> list[Result]:
    return [Result(as_dtype(dtype), weight.layout.shape)]


def _lower(weight: Operand, out: Output, *, dtype: Any) -> list[DequantizeProblem]:
    if as_dtype(dtype) not in FLOAT_DTYPES:
        raise UnsupportedError(f"dtype is {as_dtype(dtype)}; it must be float16, bfloat16 or float32")
    packing: Any = weight.layout.dtype
    return [DequantizeProblem(Address(weight.slot), packing, as_matrices(out.results[0], batch_axis=0))]


DEQUANTIZE = Op(dequantize, _lower, _results, public=False, varying={}, quantizable=("weight",))
