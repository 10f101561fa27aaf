"""Sample grouped matmuls and layers of experts, and their answers in float64."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.core.call import Call
from tilewright.core.checks import MAX_EXTENT
from tilewright.core.layout import Layout
from tilewright.core.quantized import GROUP_SIZES, Quantized
from tilewright.core.row import Row, detail
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, INT32, INT64, DType, as_dtype
from tilewright.gemm.fp8.samples import multiply_in_fp8
from tilewright.gemm.quantized.samples import Weights, cells_of, every_loop, packed
from tilewright.gemm.samples import finish, is_transposed, matrices, multiply
from tilewright.hardware import Gpu
from tilewright.ops.grouped_matmul import GROUPED_MATMUL
from tilewright.ops.grouped_matmul.glu import OAI_SLOPE, Glu
from tilewright.ops.grouped_matmul.moe import MOE
from tilewright.ops.grouped_matmul.problem import MAX_EXPERTS, GroupedProblem

# Of the cases whose rows are sorted.
MOST_CASE_EXPERTS = 3
# Of a row that has one. It is gpt-oss's.
LIMIT = 7.0


@dataclass(frozen=True, kw_only=True)
class GroupedMatmulRow(Row):
    dtype: DType = BFLOAT16
    layout: Literal["nt", "nn"] = "nt"
    tokens: int
    top_k: int = 1
    experts: int
    n: int
    k: int
    bias: bool = detail(False)
    # "ids": x has a row for each token. "per_choice": one for each of a token's choices. "offsets": those
    # rows are sorted by expert already. "moe": both matmuls of tw.moe, whose gate_up is [experts, n, k].
    form: Literal["ids", "per_choice", "offsets", "moe"] = detail("ids")
    # Only for "moe", where `bias` stands for both biases.
    activation: Literal["silu", "gelu_tanh", "swiglu_oai"] = detail("silu")
    limit: bool = detail(False)
    interleaved: bool = detail(False)
    weights: Weights | None = detail(None)  # if they are quantised
    group_size: int | None = detail(None)
    precision: Literal["strict", "fp8"] = detail("strict")

    def call(self) -> Call:
        def dense(*shape: int, dtype: DType = self.dtype) -> Layout:
            return Layout.dense(dtype, shape)

        def weights(n: int, k: int) -> Any:
            if self.weights:
                # Whole rows of gate_up stand for whole rows of down, which may be longer.
                is_whole = (
                    self.group_size and self.group_size >= self.k and self.group_size not in GROUP_SIZES
                )
                return packed(
                    self.weights, MAX_EXTENT if is_whole else self.group_size, self.dtype, self.experts, n, k
                )
            return matrices(self.dtype, self.experts, n, k, transposed=self.layout == "nn")

        choices, n, k = (self.tokens, self.top_k), self.n, self.k
        x = dense(*choices, k) if self.form == "per_choice" else dense(self.tokens, k)
        ids, bias = dense(*choices, dtype=INT32), dense(self.experts, n) if self.bias else None
        glu = Glu(self.activation, LIMIT if self.limit else None, self.interleaved)
        options: dict[str, Any] = {"precision": self.precision}
        if self.form == "moe":
            arrays = x, weights(n, k), weights(k, n // 2), ids, dense(*choices, dtype=FLOAT32)
            down_bias = dense(self.experts, k) if bias else None
            return MOE.describe(*arrays, gate_up_bias=bias, down_bias=down_bias, **glu._asdict(), **options)
        if self.form == "offsets":
            x, ends = dense(self.tokens * self.top_k, k), dense(self.experts, dtype=INT32)
            return GROUPED_MATMUL.describe(x, weights(n, k), offsets=ends, bias=bias, **options)
        return GROUPED_MATMUL.describe(x, weights(n, k), ids, bias=bias, **options)

    @classmethod
    def nearest(cls, problem: GroupedProblem, call: Call) -> Row:
        """Both problems of a call of tw.moe give the row of its first."""
        both: Any = call.lower().problems if problem.gated or problem.mixture else [problem]
        first, glu = both[0], both[0].glu or Glu()
        form: Any = "per_choice" if first.x.batch_strides[0] else "ids"
        x, weights = first.quantizing.x if hasattr(first, "quantizing") else first.x, call.op.operands[1]
        return cls(
            dtype=x.dtype,
            layout="nn" if is_transposed(first.weights) else "nt",
            tokens=first.tokens,
            top_k=first.top_k,
            experts=first.experts,
            n=first.weights.rows,
            k=x.cols,
            bias=any(one.bias for one in both),
            form="moe" if first.gated else form if first.gathers else "offsets",
            activation=glu.activation,  # type: ignore[arg-type]
            limit=glu.limit is not None,
            interleaved=glu.interleaved,
            precision="fp8" if x is not first.x else "strict",
            **cells_of(call.packings.get(weights, x.dtype)),
        )


def _fp8_cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    tile_m, tile_n, tile_k = kernel.tile_m, kernel.tile_n, kernel.tile_k

    def row(
        tokens: int, top_k: int, experts: int, n: int, k: int, by_row: bool = False, **cells: Any
    ) -> Call:
        cells |= {"tokens": tokens, "top_k": top_k, "experts": experts, "n": n, "k": k}
        group_size = 1 << 20 if by_row else None
        return GroupedMatmulRow(weights="fp8", group_size=group_size, precision="fp8", **cells).call()

    # More tiles than blocks, and a k-block count that shifts the phase.
    many = gpu.sms * kernel.blocks_per_sm // 2 + 2
    yield row(2 * many, 2, many, 2 * tile_n + 8, kernel.stages * tile_k + 8)
    yield row(tile_m + 1, 1, 1, tile_n - 8, tile_k - 8, by_row=True, dtype=FLOAT16, bias=True)
    # Sorted rows, in whole tiles and ragged ones.
    yield row(5 * tile_m + 3, 1, 3, 2 * tile_n, 2 * tile_k, form="offsets", dtype=FLOAT16)
    # Few rows, on a K that is split and outlasts a window of scales.
    yield row(3, 2, 2, 16, 19 * tile_k, form="per_choice")
    # A block finds no tile. What only mma.sync stores.
    yield row(2, 1, 2, 24, 8, form="offsets")
    yield row(5, 1, 2, tile_n + 1, 3)

    yield row(7, 5, 3, 2 * 192, 136, form="moe")
    yield row(3, 2, 2, 2 * 40, 8 * tile_k, by_row=True, form="moe", activation="gelu_tanh", bias=True)
    gpt_oss: dict[str, Any] = {"activation": "swiglu_oai", "limit": True, "interleaved": True, "bias": True}
    yield row(7, 5, 3, 2 * 72, 40, form="moe", dtype=FLOAT16, **gpt_oss)


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    if kernel.dtype is FLOAT8_E4M3:
        yield from _fp8_cases(kernel, gpu)
        return
    dtype, tile_m, tile_n, tile_k = kernel.dtype, kernel.tile_m, kernel.tile_n, kernel.tile_k

    def dense(*shape: int, dtype: DType = dtype) -> Layout:
        return Layout.dense(dtype, shape)

    formats: Iterator[Weights] = itertools.cycle(("int4_zeros", "fp8", "mxfp4"))

    def weights(experts: int, n: int, k: int) -> Any:
        if kernel.loader.decodes and k:
            format = next(formats)
            return packed("int4" if format == "mxfp4" and k % 32 else format, None, dtype, experts, n, k)
        return matrices(dtype, experts, n, k, transposed=kernel.layout == "nn")

    def routed(tokens: int, experts: int, n: int, k: int, ids: DType = INT32, **options: Any) -> Call:
        x, choices = dense(tokens, k), dense(tokens, dtype=ids)
        return GROUPED_MATMUL.describe(x, weights(experts, n, k), choices, **options)

    def layer(
        tokens: int,
        top_k: int,
        experts: int,
        inner: int,
        k: int,
        residual: DType | None = None,
        bias: DType | None = None,
        **glu: Any,
    ) -> Call:
        ids, shares = dense(tokens, top_k, dtype=INT32), dense(tokens, top_k, dtype=FLOAT32)
        gate_up, down = weights(experts, 2 * inner, k), weights(experts, k, inner)
        return MOE.describe(
            dense(tokens, k),
            gate_up,
            down,
            ids,
            shares,
            residual=residual and dense(tokens, k, dtype=residual),
            gate_up_bias=bias and dense(experts, 2 * inner, dtype=bias),
            down_bias=bias and dense(experts, k, dtype=bias),
            **glu,
        )

    # More tiles than blocks, and a k-block count that shifts the phase.
    many = gpu.sms * kernel.blocks_per_sm // 2 + 2
    yield routed(4 * many, many, 2 * tile_n + 8, kernel.stages * tile_k + 8, ids=INT64)
    for edge in (-1, 0, 1):
        yield routed(tile_m + edge, 1, tile_n + 8 * edge, tile_k + 8 * edge)

    yield from (GroupedMatmulRow(tokens=m, experts=1, **cells).call() for m, cells in every_loop(kernel, gpu))

    # Sorted rows, with each kind of bias.
    x, ends = dense(2 * tile_m + 3, tile_k + 8), dense(3, dtype=INT32)
    yield GROUPED_MATMUL.describe(x, weights(3, tile_n, tile_k + 8), offsets=ends, bias=dense(3, tile_n))
    yield routed(9, 40, 24, 8, bias=dense(40, 24, dtype=FLOAT32), ids=as_dtype("uint32"))

    # A block goes through nearly whole tiles of sorted rows, which end in different warps.
    if kernel.tma and not kernel.mainloop.swapped:
        experts, k = min(3 * gpu.sms + 1, MAX_EXPERTS), 2 * tile_k + 8
        x, ends = dense(experts * (tile_m - 20), k), dense(experts, dtype=INT32)
        yield GROUPED_MATMUL.describe(x, weights(experts, tile_n // 2 + 8, k), offsets=ends)

    # The grid has room for two groups, and one row at most is in any: a block finds no tile.
    yield GROUPED_MATMUL.describe(dense(2, 8), weights(2, 24, 8), offsets=dense(2, dtype=INT32))

    # What only a general loader takes; the last of them makes ExpertSort take two launches.
    yield routed(tile_m + 1, 2, tile_n + 1, 2 * tile_k + 1)
    yield routed(3, 2, 5, 0)
    yield routed(4500, 40, 1, 1)

    yield layer(7, 5, 3, tile_n // 2 + 8, 40, residual=dtype)
    if kernel.loader.decodes:  # which takes halves of whole strips
        yield layer(7, 5, 3, tile_n // 2 + 16, 64)
        yield layer(1, 1, 2, 32, 8 * tile_k)
    # Few ids, and so few tiles that a kernel which may split K does.
    yield layer(3, 2, 2, 8, 8 * tile_k + 8, residual=FLOAT32)
    # The other gates: as gpt-oss has it, and with few ids.
    yield layer(
        7, 5, 3, tile_n // 2 + 8, 40, bias=dtype, activation="swiglu_oai", limit=2.5, interleaved=True
    )
    yield layer(3, 2, 2, 8, 8 * tile_k + 8, bias=FLOAT32, activation="gelu_tanh")
    yield GROUPED_MATMUL.describe(dense(5, 2, 1024), weights(2, 16, 1024), dense(5, 2, dtype=INT32))


def chosen_operands(call: Call, random: Any) -> dict[str, Any]:
    """A workload row is routed as by a balanced router. In the cases, ids stray and groups are uneven."""
    import numpy as np

    layouts: dict[str, Any] = dict(zip(call.op.operands, call.operands, strict=True))
    x, ids, experts = layouts["x"], layouts["expert_ids"], call.operands[1].shape[0]  # type: ignore[union-attr]
    if ids is None:
        if experts <= MOST_CASE_EXPERTS:
            return {"offsets": np.sort(random.integers(x.shape[0], size=experts))}
        return {"offsets": random.multinomial(x.shape[0], [1 / experts] * experts).cumsum()}
    if len(ids.shape) == 2 and (call.op is GROUPED_MATMUL or ids.shape[1] <= experts):
        ranking = random.random((ids.shape[0], experts)).argsort()
        chosen = {"expert_ids": ranking[:, np.arange(ids.shape[1]) % experts]}
    else:
        chosen = {"expert_ids": random.integers(-1, experts + 1, ids.shape) * (experts > 1)}
    if call.op is MOE:
        # Small, so that two matmuls in a row stay within float16.
        chosen["x"] = random.integers(-3, 4, x.shape, "int8") / np.float32(16 if x.shape[1] <= 256 else 256)
    return chosen


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    options = dict(call.options)
    in_fp8 = call.packings if options.pop("precision") == "fp8" else {}
    if call.op is MOE:
        return _layer(Glu(**options), in_fp8, window, *operands)
    return _grouped(in_fp8.get("weights"), window, *operands)


def _multiply(rows: Any, right: Any, in_fp8: Quantized | None) -> Expected:
    return multiply_in_fp8(Expected(rows, 0.0), right, in_fp8) if in_fp8 else multiply(rows, right)


def _grouped(
    in_fp8: Quantized | None, window: Window, x: Any, weights: Any, expert_ids: Any, offsets: Any, bias: Any
) -> Expected:
    import numpy as np

    slots, cols = window[:-1], window[-1]
    if offsets is None:
        ids = expert_ids.numpy()[slots]
    else:
        ids = np.searchsorted(offsets.numpy(), np.arange(x.shape[0])[slots], side="right")
    rows = load(x[slots[: len(x.shape) - 1]])
    if rows.ndim == ids.ndim:
        rows = np.broadcast_to(rows[:, None], (*ids.shape, x.shape[-1]))

    values, tolerance = np.zeros((2, *ids.shape, len(range(weights.shape[1])[cols])))
    for expert in _experts_among(ids, weights):
        own = ids == expert
        product = _multiply(rows[own], load(weights[expert, cols]).T, in_fp8)
        values[own], tolerance[own] = finish(product, _bias_of(bias, expert, cols), None)
    return Expected(values, tolerance)


def _layer(
    glu: Glu,
    in_fp8: Mapping[str, Quantized],
    window: Window,
    x: Any,
    gate_up: Any,
    down: Any,
    expert_ids: Any,
    shares: Any,
    residual: Any,
    gate_up_bias: Any,
    down_bias: Any,
) -> Expected:
    """Both matmuls round their results to x's dtype, and the tolerance follows that through."""
    import numpy as np

    tokens, cols = window
    fraction_bits = as_dtype(x.dtype).fraction_bits
    assert fraction_bits

    def rounded(exact: Expected) -> Expected:
        subnormal_step = 2.0**-24
        error = (np.abs(exact.values) + exact.tolerance) * 2.0 ** -(fraction_bits + 1) + subnormal_step
        return Expected(exact.values, exact.tolerance + error)

    rows, ids, shares = load(x[tokens]), expert_ids.numpy()[tokens], load(shares[tokens])
    values, tolerance = np.zeros((2, len(rows), len(range(x.shape[1])[cols])))
    if residual is not None:
        values += load(residual[tokens, cols])
    for expert in _experts_among(ids, down):
        token, choice = np.nonzero(ids == expert)
        both = _multiply(rows[token], load(gate_up[expert]).T, in_fp8.get("gate_up"))
        hidden = _gated(glu, finish(both, _bias_of(gate_up_bias, expert), None))

        down_weights = load(down[expert, cols]).T
        if in_fp8:
            product = multiply_in_fp8(hidden, down_weights, in_fp8["down"], stored_as=as_dtype(x.dtype))
        else:
            sums, error = multiply(hidden.values, down_weights)
            product = Expected(sums, error + rounded(hidden).tolerance @ np.abs(down_weights))
        product = rounded(finish(product, _bias_of(down_bias, expert, cols), None))
        share = shares[token, choice, None]
        np.add.at(values, token, share * product.values)
        np.add.at(tolerance, token, np.abs(share) * product.tolerance)
    return Expected(values, tolerance)


def _gated(glu: Glu, both: Expected) -> Expected:
    import numpy as np

    values, tolerance = np.broadcast_arrays(*both)
    inner, limit = values.shape[1] // 2, glu.limit or np.inf
    gates, ups = (np.s_[:, ::2], np.s_[:, 1::2]) if glu.interleaved else (np.s_[:, :inner], np.s_[:, inner:])
    gate, up = np.minimum(values[gates], limit), np.clip(values[ups], -limit, limit)
    activation, slope = glu.activation, 1.0
    if activation == "swiglu_oai":
        activation, slope, up = "silu", OAI_SLOPE, up + 1
    gate, gate_tolerance = (
        one / slope for one in finish(Expected(slope * gate, slope * tolerance[gates]), None, activation)
    )
    return Expected(gate * up, gate_tolerance * (np.abs(up) + tolerance[ups]) + np.abs(gate) * tolerance[ups])


def _bias_of(bias: Any, expert: int, cols: slice = slice(None)) -> Any:
    return None if bias is None else load(bias[expert, cols])


def _experts_among(ids: Any, weights: Any) -> list[int]:
    return sorted(expert for expert in set(ids.ravel().tolist()) if 0 <= expert < weights.shape[0])


SAMPLES = Samples(GroupedMatmulRow, cases, reference, chosen_operands=chosen_operands)
