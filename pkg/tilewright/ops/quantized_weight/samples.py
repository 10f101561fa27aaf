"""Sample calls of the three kernels of tw.QuantizedWeight, and what NumPy makes of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core import quantized
from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.quantized import NIBBLE_ORDER, PANEL, STRIP_ROWS, WHOLE_ROW, Quantized
from tilewright.core.row import Row
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT_DTYPES, UINT8, DType
from tilewright.gemm.quantized import on_host
from tilewright.gemm.quantized.samples import EVERY_PACKING, Weights, packed
from tilewright.hardware import Gpu
from tilewright.ops.quantized_weight import DEQUANTIZE
from tilewright.ops.quantized_weight.checkpoints import Checkpoint
from tilewright.ops.quantized_weight.quantize import (
    LARGEST_CODES,
    QUANTIZE,
    Quantize,
    checkpoint_for,
    layouts_for,
)
from tilewright.ops.quantized_weight.repack import REPACK, Repack

LARGEST_E2M1, LARGEST_E4M3 = 6, 448


@dataclass(frozen=True, kw_only=True)
class DequantizeRow(Row):
    dtype: DType = BFLOAT16
    weights: Weights
    group_size: int | None = None
    n: int
    k: int

    def call(self) -> Call:
        return DEQUANTIZE.describe(
            packed(self.weights, self.group_size, self.dtype, self.n, self.k), self.dtype
        )


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    if not isinstance(kernel, Quantize | Repack):
        for index, (weights, group_size) in enumerate(EVERY_PACKING):
            dtype = FLOAT_DTYPES[index % 3]
            yield DEQUANTIZE.describe(packed(weights, group_size, dtype, 2, 37, 160), dtype)
        yield DequantizeRow(weights="int4", group_size=33, n=40, k=33).call()
        return
    for format, group_size, dtype, k in (
        ("int4", 32, FLOAT16, 161),
        ("int4", None, FLOAT32, 70),
        ("mxfp4", 32, BFLOAT16, 160),
        ("nvfp4", 16, FLOAT16, 144),
        ("fp8", 128, BFLOAT16, 131),
    ):
        weight = Layout.dense(dtype, (2, 130 if format == "fp8" else 19, k))
        checkpoint = checkpoint_for(weight, format, group_size)
        codes, scales, factors = layouts_for(checkpoint)
        if isinstance(kernel, Quantize):
            yield QUANTIZE.describe(weight, codes, scales, factors, checkpoint=checkpoint)
        else:
            yield REPACK.describe(
                codes, scales, None, factors, checkpoint.dtype.storage, checkpoint=checkpoint
            )
    if isinstance(kernel, Repack):
        asymmetric = Checkpoint(Quantized.of("int4", (2, 18, 40), WHOLE_ROW, BFLOAT16, quantized.ZEROS))
        codes, scales, _ = layouts_for(asymmetric)
        zeros = Layout.dense(UINT8, (2, 9, 1))
        yield REPACK.describe(codes, scales, zeros, None, asymmetric.dtype.storage, checkpoint=asymmetric)


def chosen_operands(call: Call, random: Any) -> dict[str, Any]:
    """Any bytes, but for those that are NaN in fp8 or MXFP4."""
    if call.op is QUANTIZE:
        return {"weight": random.standard_normal(call.named["weight"].layout.shape)}  # type: ignore[union-attr]
    operands = (one for one in call.named.values() if one and one.layout.dtype is UINT8)
    return {
        name: random.integers(127, size=layout.shape) + random.choice([0, 128])
        for name, _, layout in operands
    }


def _repacked(checkpoint: Checkpoint, codes: Any, scales: Any, zeros: Any, factors: Any) -> Any:
    import numpy as np

    dtype = checkpoint.dtype
    (n, k), data = dtype.shape[-2:], np.zeros(dtype.storage.shape, np.uint8)

    def padded(rows: Any, cols: int) -> Any:
        return np.pad(rows, ((0, dtype.rows - n), (0, cols - rows.shape[1])))

    def put(section: Any, rows: Any) -> None:
        section[...] = padded(rows, section[0, 0].size).reshape(section.shape)

    def nibbles(array: Any) -> Any:
        return np.stack([array & 15, array >> 4], -1).reshape(len(array), -1)

    for expert, matrix in enumerate(data):
        into, own = on_host.sections(dtype, matrix), codes[expert].numpy()
        if dtype.bits == 8:
            put(into.codes, own[:, :k])
        else:
            own = padded(nibbles(own)[:, :k], dtype.panels * PANEL)
            own = own if dtype.format == "int4" else (own << 1 | own >> 3) & 15
            own = own.reshape(-1, len(NIBBLE_ORDER))[:, NIBBLE_ORDER]
            into.codes[...] = (own[:, ::2] | own[:, 1::2] << 4).reshape(-1, STRIP_ROWS, *into.codes.shape[2:])
        by_row = scales[expert].numpy().repeat(checkpoint.block_rows, axis=0)[:n].view(np.uint8)
        put(into.scales, by_row)
        if zeros is not None:
            put(into.zeros, nibbles(zeros[expert].numpy().T).T)
        if factors is not None:
            into.factors[: FLOAT32.size * n] = factors[expert].numpy().view(np.uint8).ravel()
        elif dtype.factor_dtype:
            largest = padded(by_row, by_row.shape[1]).max(axis=1) if dtype.bits == 4 else 127
            into.factors.view(np.uint16)[...] = np.maximum(np.asarray(largest, np.uint16) << 7, 1 << 6)
    return data


def _quantized(checkpoint: Checkpoint, weight: Any) -> list[Any]:
    """Its codes, scales and factors, by the kernel's own steps in float32."""
    import numpy as np

    from tilewright.runtime.arrays.ndarrays import numpy_dtype

    dtype, values = checkpoint.dtype, weight.numpy().astype(np.float32)
    (n, k), rows, cols = dtype.shape[-2:], checkpoint.block_rows, dtype.group_size or dtype.shape[-1]
    largest = np.maximum.reduceat(
        np.maximum.reduceat(np.abs(values), range(0, n, rows), 1), range(0, k, cols), 2
    )
    stored_as, most = numpy_dtype(dtype.scale_dtype), np.float32(LARGEST_CODES[dtype.format])
    factors = largest.max(axis=2, keepdims=True) / most if dtype.format == "nvfp4" else None
    if dtype.format == "mxfp4":
        steps = 2 ** np.ceil(np.log2(largest / most))
        scales = np.log2(steps) + 127
    else:
        scales = (largest / most if factors is None else largest / LARGEST_E2M1 / factors).astype(stored_as)
        steps = scales.astype(np.float32) * (1 if factors is None else factors)
    scaled = np.pad(values / steps.repeat(rows, 1).repeat(cols, 2)[:, :n, :k], ((0, 0), (0, 0), (0, k % 2)))

    if dtype.format == "fp8":
        codes = scaled.clip(-LARGEST_E4M3, LARGEST_E4M3).astype("float8_e4m3fn").view(np.uint8)
    else:
        even_first = np.array([0, 2, 4, 6, 1, 3, 5, 7])
        nearest = even_first[np.abs(np.abs(scaled)[..., None] - np.take(on_host.E2M1, even_first)).argmin(-1)]
        codes = (
            np.rint(scaled).clip(-8, 7) + 8 if dtype.format == "int4" else nearest + 8 * np.signbit(scaled)
        )
        codes = codes[..., ::2] + 16 * codes[..., 1::2]
    return [codes, scales, *([] if factors is None else [factors])]


def _outputs(call: Call, operands: tuple[Any, ...]) -> list[Expected]:
    checkpoint = call.options["checkpoint"]
    arrays = (
        [_repacked(checkpoint, *operands[:-1])] if call.op is REPACK else _quantized(checkpoint, operands[0])
    )
    return [Expected(array.astype("float64"), 0.0) for array in arrays]


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    if call.op is DEQUANTIZE:
        return Expected(load(operands[0][window[:-1]])[..., window[-1]], 0.0)
    return _outputs(call, operands)[0]


SAMPLES = Samples(
    DequantizeRow,
    cases,
    reference,
    chosen_operands,
    lambda call, operands, window: _outputs(call, operands)[1:],
    in_workloads=False,
)
