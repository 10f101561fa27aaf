"""A chain of dependent calls with no synchronisation, in which a missing or misplaced PDL wait shows.

Under programmatic dependent launch (PDL), a kernel starts while the one before it still runs. Two arrays take
turns as a link's input and its output, and all links share one workspace. So a kernel that reads too early
gets the values of two links ago, and one that writes too early spoils what the link before is still reading.
The grids are small, which leaves SMs free for the next kernel to start on.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.core.layout import Layout
from tilewright.errors import DriverError, UnsupportedError
from tilewright.measure.case import WrongResult, bits_of
from tilewright.measure.timing import Stream
from tilewright.runtime.arrays.ndarrays import Array
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import Device
from tilewright.runtime.plan import PlannedCall

LINKS = 50
ROWS, WIDTH = 64, 256
HEAD_DIM, CHANNELS, EXPERTS = 128, 64, 4
# Enough that a decode step is split along the keys, and so goes through the workspace.
CACHED_KEYS = 2048


class Link(NamedTuple):
    plan: PlannedCall
    operands: Sequence[Tensor | None]
    out: Tensor | None

    def __str__(self) -> str:
        return " + ".join(self.plan.kernels)


def _link(op: Callable[..., Any], *operands: Tensor, out: Tensor, **options: Any) -> Link:
    return Link(tw.plan(op, *operands, out=out, **options), operands, out)


def _shaped(tensor: Tensor, *shape: int) -> Tensor:
    """The first elements of a dense array, in another shape."""
    return tensor._view(Layout.dense(tensor._layout.dtype, shape))


class Turn:
    """The ways to go from `x` to `y`. Each gives links after which every element of `x` has had its say.

    They pass `x` as either factor, as a bias and as keys, since a kernel might fetch only one of those ahead
    of its wait. The other operands are random, and scaled by the size of `x`, so values neither overflow nor
    fade whichever ops take part.
    """

    def __init__(self, x: Tensor, y: Tensor, random: np.random.Generator) -> None:
        self.x, self.y, self._random = x, y, random
        self._gain = float(1 / np.sqrt(np.square(x.numpy().astype(np.float64)).mean()))

    def _normal(self, *shape: int, deviation: float = 1, dtype: str | None = None) -> Tensor:
        values = deviation * self._random.standard_normal(shape, np.float32)
        return tw.asarray(values, dtype or self.x.dtype, self.x.device)

    def _weights(self, *shape: int, terms: int = WIDTH) -> Tensor:
        return self._normal(*shape, deviation=self._gain * terms**-0.5)

    def _expert_ids(self, *shape: int) -> Tensor:
        return self._indices(self._random.integers(EXPERTS, size=shape))

    def _indices(self, values: Any) -> Tensor:
        return tw.asarray(values, "int32", self.x.device)

    def _accumulate(self) -> Link:
        return _link(tw.add, self.x, self.y, out=self.y)

    def linear(self) -> list[Link]:
        return [_link(tw.linear, self.x, self._weights(WIDTH, WIDTH), self.x[-1], out=self.y)]

    def residual(self) -> list[Link]:
        """`x` comes in as the residual alone."""
        first, second = self._normal(ROWS, WIDTH), self._normal(WIDTH, WIDTH, deviation=0.25 * WIDTH**-0.5)
        plan = tw.plan(tw.linear, first, second, residual=self.x, out=self.y)
        return [Link(plan, (first, second, None, self.x), self.y)]

    def gated_linear(self) -> list[Link]:
        """As weights, `x` is what a kernel asks L2 for before its wait."""
        rows, out = self._weights(WIDTH, WIDTH), _shaped(self.y, WIDTH, ROWS)
        return [_link(tw.gated_linear, rows, self.x, self.x, out=out, activation="relu")]

    def matmul(self) -> list[Link]:
        return [_link(tw.matmul, self._weights(ROWS, ROWS, terms=ROWS), self.x, out=self.y)]

    def add(self) -> list[Link]:
        return [_link(tw.add, self._normal(ROWS, WIDTH), self.x, out=self.y)]

    def rms_norm(self) -> list[Link]:
        """A row of `x` is also the weight, which a kernel asks L2 for before its wait."""
        return [_link(tw.rms_norm, self.x, self.x[-1], out=self.y)]

    def rope(self) -> list[Link]:
        """It turns the halves of `x` in place, and `y` is the cache that gets them."""
        halves = _shaped(self.x, ROWS, 2, WIDTH // 2)
        q, k, cache = halves[:, :1], halves[:, 1:], _shaped(self.y, 2, ROWS, 1, WIDTH // 2)
        angles = self._random.uniform(0, 2 * np.pi, (ROWS, WIDTH // 4))
        cos_sin = tw.asarray(np.hstack([np.cos(angles), np.sin(angles)]), "float32", self.x.device)
        places = self._indices(self._random.permutation(ROWS))
        plan = tw.plan(tw.rope, q, k, cos_sin, places, k_cache=cache, slots=places)
        return [
            Link(plan, (q, k, cos_sin, places, None, None, None, cache, None, places), None),
            self._accumulate(),
        ]

    def topk_routing(self) -> list[Link]:
        """`x` is the logits and the bias, and then what the chosen experts multiply."""
        ids, weights = (tw.zeros((ROWS, 2), dtype, self.x.device) for dtype in ("int32", "float32"))
        logits, bias = self.x[:, :EXPERTS], self.x[-1, :EXPERTS]
        plan = tw.plan(tw.topk_routing, logits, 2, bias=bias, out=(ids, weights))
        return [Link(plan, (logits, bias, ids, weights), None), *self._experts(ids, weights)]

    def cross_attention(self) -> list[Link]:
        q, out = (_shaped(one, WIDTH // HEAD_DIM, ROWS, HEAD_DIM) for one in (self.x, self.y))
        k, v = self._weights(1, WIDTH, HEAD_DIM, terms=HEAD_DIM), self._normal(1, WIDTH, HEAD_DIM)
        return [_link(tw.attention, q, k, v, out=out, scale=3.0)]

    def self_attention(self) -> list[Link]:
        heads, out = (_shaped(one, WIDTH // HEAD_DIM, ROWS, HEAD_DIM) for one in (self.x, self.y))
        scale = self._gain**2 / HEAD_DIM
        return [
            _link(tw.attention, heads, heads, heads, out=out, scale=scale, causal=True),
            self._accumulate(),
        ]

    def decode(self) -> list[Link]:
        q, out = (_shaped(one, 4, 1, HEAD_DIM) for one in (self.x, self.y))
        k, v = self._weights(1, CACHED_KEYS, HEAD_DIM, terms=HEAD_DIM), self._normal(1, CACHED_KEYS, HEAD_DIM)
        return [_link(tw.attention, q, k, v, out=out, scale=3.0), self._accumulate()]

    def paged_attention(self) -> list[Link]:
        """`x` is the queries, and first it is written to some slots of the cache."""
        heads, page_size, sequences = WIDTH // HEAD_DIM, 16, 2
        tokens, out = (_shaped(one, ROWS, heads, HEAD_DIM) for one in (self.x, self.y))
        pages = 2 * ROWS // page_size
        k, v = (self._normal(pages, page_size, heads, HEAD_DIM) for _ in "kv")
        slots = self._indices(self._random.permutation(2 * ROWS)[:ROWS])
        starts, lengths = self._indices([0, 1, ROWS]), self._indices([ROWS, ROWS - 1])
        table = self._indices(self._random.permutation(pages).reshape(sequences, -1))
        options = {"seqlens_k": lengths, "page_table": table, "scale": self._gain / HEAD_DIM}
        attend = tw.plan(tw.varlen_attention, tokens, k, v, starts, out=out, **options)
        return [
            Link(
                tw.plan(tw.write_kv_cache, tokens, tokens, k, v, slots), (tokens, tokens, k, v, slots), None
            ),
            Link(attend, (tokens, k, v, starts, None, lengths, table), out),
            self._accumulate(),
        ]

    def conv2d_channels_last(self) -> list[Link]:
        image, out = (_shaped(one, 1, 16, 16, CHANNELS).transpose(0, 3, 1, 2) for one in (self.x, self.y))
        weight = self._weights(CHANNELS, 3, 3, CHANNELS, terms=9 * CHANNELS).transpose(0, 3, 1, 2)
        return [_link(tw.conv2d, image, weight, out=out, padding=1)]

    def conv2d_packed(self) -> list[Link]:
        """Channels-first arrays are first copied into the workspace."""
        image, out = (_shaped(one, 1, CHANNELS, 16, 16) for one in (self.x, self.y))
        weight = self._weights(CHANNELS, CHANNELS, 3, 3, terms=9 * CHANNELS)
        return [_link(tw.conv2d, image, weight, out=out, padding=1)]

    def grouped_matmul(self) -> list[Link]:
        weights = self._weights(EXPERTS, WIDTH, WIDTH)
        return [_link(tw.grouped_matmul, self.x, weights, self._expert_ids(ROWS), out=self.y)]

    def moe(self) -> list[Link]:
        return self._experts(self._expert_ids(ROWS, 2), self._normal(ROWS, 2))

    def _experts(self, *routing: Tensor) -> list[Link]:
        inner = 64
        gate_up = self._weights(EXPERTS, 2 * inner, WIDTH)
        down = self._normal(EXPERTS, WIDTH, inner, deviation=0.5 * inner**-0.5)
        return [_link(tw.moe, self.x, gate_up, down, *routing, out=self.y), self._accumulate()]

    def scaled_matmul(self) -> list[Link]:
        """`x` comes in as the bias alone."""
        a, b = (self._normal(rows, WIDTH, dtype="float8_e4m3fn") for rows in (ROWS, WIDTH))
        scale = tw.asarray([WIDTH**-0.25 / 2], "float32", self.x.device)
        plan = tw.plan(tw.scaled_matmul, a, b.T, scale, scale, bias=self.x[-1], out_dtype=self.x.dtype)
        return [Link(plan, (a, b.T, scale, scale, self.x[-1]), self.y), self._accumulate()]

    def quantized_linear(self) -> list[Link]:
        weight: Any = tw.QuantizedWeight.quantize(self._weights(WIDTH, WIDTH), "int4")
        return [_link(tw.linear, self.x, weight, self.x[-1], out=self.y)]

    def fp8_linear(self) -> list[Link]:
        """It first quantises `x` into the workspace."""
        weight: Any = tw.QuantizedWeight.quantize(self._weights(WIDTH, WIDTH), "fp8")
        return [_link(tw.linear, self.x, weight, out=self.y, precision="fp8")]

    # Those that use the workspace are neighbours, so each overwrites it while the one before may still read.
    WAYS = (
        *(linear, matmul, add, conv2d_channels_last, residual, gated_linear),
        *(cross_attention, self_attention, scaled_matmul, rms_norm, rope, quantized_linear),
        *(conv2d_packed, fp8_linear, grouped_matmul, moe, topk_routing, decode, paged_attention),
    )


class Chain:
    """Its links are those that the wheel has kernels for. Making it runs them, with a wait after each."""

    def __init__(self, device: Device, dtype: str = "bfloat16", length: int = LINKS) -> None:
        random = np.random.default_rng(0)
        self.device, self.links = device, list[Link]()
        self._first = [tw.asarray(random.standard_normal((ROWS, WIDTH)), dtype, device.ordinal) for _ in "xy"]
        self._arrays = [tw.empty((ROWS, WIDTH), dtype, device.ordinal) for _ in "xy"]
        self._workspace = tw.empty(0, "uint8", device.ordinal)
        self.expected: list[Array] = []  # both arrays, after each link
        with device.current():
            self._stream = Stream()
            self._reset()
            for link in self._forge(random, length):
                self._append(link)

    def _forge(self, random: np.random.Generator, length: int) -> Iterator[Link]:
        x, y = self._arrays
        ways = list(Turn.WAYS)
        while ways and len(self.links) < length:
            way = ways.pop(0)
            with contextlib.suppress(UnsupportedError):
                yield from way(Turn(x, y, random))
                ways.append(way)
                x, y = y, x

    def _append(self, link: Link) -> None:
        if link.plan.workspace_bytes > len(self._workspace):
            self._workspace = tw.empty(link.plan.workspace_bytes, "uint8", self.device.ordinal)
        self.links.append(link)
        before = self._read()
        try:
            self.enqueue(link)
            self.expected.append(self._read())
        except DriverError as error:
            raise WrongResult(f"{self._name(len(self.links))} fails even by itself: {error}") from None
        if not np.isfinite(self.expected[-1].astype(np.float32)).all():
            raise WrongResult(f"{self._name(len(self.links))} gives NaN or infinity even by itself")
        if link.out is not None and np.array_equal(self.expected[-1], before):
            raise WrongResult(f"{self._name(len(self.links))} writes nothing even by itself")

    def enqueue(self, link: Link) -> None:
        link.plan(*link.operands, out=link.out, workspace=self._workspace, stream=self._stream.handle)

    def _reset(self) -> None:
        for array, first in zip(self._arrays, self._first, strict=True):
            self.device.call("cuMemcpyDtoD_v2", array._address, first._address, array._layout.span[1])
        streams.synchronize(self.device)

    def _read(self) -> Array:
        return np.stack([array.numpy() for array in self._arrays])

    def _name(self, count: int) -> str:
        return f"link {count} ({self.links[count - 1]})"

    def wrong_after(self, count: int, replays: int) -> int:
        """How many elements differ after the first `count` links, in the first replay in which any does.

        They run as a graph. From Python, each of these short kernels would end before the next was launched.
        """

        def enqueue() -> None:
            for link in self.links[:count]:
                self.enqueue(link)

        with self.device.current(), contextlib.closing(self._stream.capture(enqueue)) as graph:
            for _ in range(replays):
                self._reset()
                graph.replay()
                if wrong := np.count_nonzero(bits_of(self._read()) != bits_of(self.expected[count - 1])):
                    return int(wrong)
        return 0

    def verify(self, replays: int = 4) -> None:
        """Raises WrongResult unless it gives the very bits that it gave with the waits."""
        if not self.wrong_after(len(self.links), replays):
            return
        # Later links overwrite the evidence, so ever longer chains are run until one goes wrong.
        for _, count in itertools.product(range(3), range(1, len(self.links) + 1)):
            if wrong := self.wrong_after(count, replays):
                before = f" after {self._name(count - 1)}" if count > 1 else ""
                raise WrongResult(
                    f"{self._name(count)}{before} is the first to go wrong: {wrong} elements differ from "
                    "those of a run that waits after each call"
                )
        raise WrongResult("it differed once from a run that waits after each call, and then never again")
