"""tw.rope."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.config import Config
from tilewright.core.checks import check_flag, checked_float, require_dtype, require_shape
from tilewright.core.hints import ArrayLike, StreamLike
from tilewright.core.kv_cache import Write, checked_writes
from tilewright.core.lowering import Operand, Output
from tilewright.core.matrices import Matrices, as_matrices, by_head
from tilewright.core.pieces import PIECE_ELEMENTS
from tilewright.core.tile import WARP_THREADS, round_up
from tilewright.dtypes import FLOAT_DTYPES, INT32, INT64
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.runtime.op import Op

# The kernel numbers its threads in 31 bits, and each has two elements or more.
MAX_ELEMENTS = 1 << 31
LANE_ELEMENTS = 2 * PIECE_ELEMENTS
# One warp sums a head's squares.
MAX_NORMED_WIDTH = WARP_THREADS * LANE_ELEMENTS


def rope(
    q: ArrayLike,
    k: ArrayLike,
    cos_sin: ArrayLike,
    positions: ArrayLike,
    *,
    interleaved: bool = False,
    q_norm: ArrayLike | None = None,
    k_norm: ArrayLike | None = None,
    eps: float = 1e-6,
    v: ArrayLike | None = None,
    k_cache: ArrayLike | None = None,
    v_cache: ArrayLike | None = None,
    slots: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> None:
    """Applies rotary position embeddings (RoPE) to q and k in place, in float32.

    The same launch can first apply an RMSNorm to each head, and then write k and v to a paged KV cache.

    Args:
        q: `[T, H, D]`, with any strides, in float16, bfloat16 or float32.
        k: `[T, Hk, D]`, likewise. q, k and v may be columns of one array.
        cos_sin: `[positions, R]`, in any of the three dtypes: R/2 cosines, then R/2 sines. R is even and at
            most D. The first R channels of each head turn.
        positions: int32 or int64 `[T]`: each token's row of `cos_sin`. A token whose position is outside the
            table is not rotated, but is still normalised and cached.
        interleaved: Whether neighbours turn together, as in GPT-J. By default channel i turns with i + R/2.
        q_norm: `[D]`, in any of the three dtypes: the weight of an RMSNorm of each head of q, as in Qwen3.
        k_norm: The same for k.
        eps: Of both norms.
        v: `[T, Hk, Dv]`, which is only copied to `v_cache`.
        k_cache: A pool of pages `[P, page_size, Hk, D]`. It gets the very bits that `write_kv_cache` would
            write for the new k. The remaining arrays are as for that function.
        v_cache: The same for v, or None with it.
        slots: int32 or int64 `[T]`, given with `k_cache`. A slot outside the pool is skipped.
        k_scale: float32 `[1]` or `[Hk]`. The cache gets `k / k_scale`.
        v_scale: The same for v.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Raises:
        ShapeError: The operands' shapes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> q, k = tw.asarray([[[1, 2, 3, 4]]], "float16"), tw.zeros((1, 1, 4), "float16")
        >>> quarter_turn = tw.asarray([[0, 0, 1, 1]], "float32")
        >>> tw.rope(q, k, quarter_turn, tw.asarray([0], "int32"))
        >>> q.numpy().ravel().tolist()
        [-3.0, -4.0, 1.0, 2.0]
    """
    operands = (q, k, cos_sin, positions, q_norm, k_norm, v, k_cache, v_cache, slots, k_scale, v_scale)
    ROPE.run(operands, (interleaved, eps, config), None, stream)


class Section(NamedTuple):
    """The work on one of q, k and v."""

    tokens: Matrices  # a matrix for each head
    heads: int
    rotary: int  # how many channels turn
    norm: Matrices | None  # one row
    write: Write | None

    @property
    def read_cols(self) -> int:
        return self.tokens.cols if self.norm or self.write else self.rotary

    @property
    def head_bytes(self) -> int:
        """Read and written."""
        changed = self.tokens.cols if self.norm else self.rotary
        cached = self.write.cache.dtype.size * self.tokens.cols if self.write else 0
        return (self.read_cols + changed) * self.tokens.dtype.size + cached

    def __str__(self) -> str:
        """A pool of one page counts as any other."""
        tokens, cache = self.tokens, self.write and self.write.cache
        return (
            f"{tokens.name}={self.heads}x{tokens.cols} {tokens.dtype.short} {tokens.layout_key}"
            + " normed" * bool(self.norm)
            + (f" to {cache.dtype.short} {cache.layout_key.rstrip('io')}" if cache else "")
        )


@dataclass(frozen=True)
class RopeProblem:
    sections: tuple[Section, ...]
    cos_sin: Matrices
    positions: Matrices
    slots: Matrices | None
    interleaved: bool
    eps: float

    op = "rope"
    batch_invariant = True  # whatever the config

    def nominal(self, tile_m: int) -> RopeProblem:
        """See PieceKernel.cost."""
        return self

    @property
    def tokens(self) -> int:
        return self.positions.rows

    @property
    def caches(self) -> list[Matrices]:
        return [section.write.cache for section in self.sections if section.write]

    @property
    def flops(self) -> int:
        each = (one.heads * (3 * one.rotary + 4 * one.tokens.cols * bool(one.norm)) for one in self.sections)
        return self.tokens * sum(each)

    @property
    def nbytes(self) -> int:
        """With a row of the table for each token."""
        small = sum(one.cols * one.dtype.size for one in (self.cos_sin, self.positions, self.slots) if one)
        return self.tokens * (small + sum(one.heads * one.head_bytes for one in self.sections))

    @property
    def key(self) -> str:
        table = f"{self.cos_sin.cols} {self.cos_sin.dtype.short}{' interleaved' * self.interleaved}"
        return f"rope {self.tokens} by {table}: {', '.join(map(str, self.sections))}"


def _checked_rotary(q: Operand, k: Operand, cos_sin: Operand, positions: Operand) -> int:
    if len(q.layout.shape) != 3 or len(k.layout.shape) != 3:
        raise ShapeError(
            f"q is {q.layout.shape} and k is {k.layout.shape}; they must be [T, H, D] and [T, Hk, D]"
        )
    (tokens, _, width), table = q.layout.shape, cos_sin.layout.shape
    require_shape(k, "with the tokens and the head size of q", (tokens, k.layout.shape[1], width))
    for operand in (q, k, cos_sin):
        require_dtype(operand, FLOAT_DTYPES)
        if operand.layout.size > MAX_ELEMENTS:
            raise UnsupportedError(f"{operand.name} is {operand.layout.shape}; the limit is 2^31 elements")
    if len(table) != 2 or table[1] % 2 or not 0 < table[1] <= width:
        raise ShapeError(f"cos_sin is {table}; it must be [positions, R], with R even and from 2 to {width}")
    require_dtype(positions, (INT32, INT64))
    require_shape(positions, "a position for each token of q", (tokens,))
    return table[1]


def _checked_norm(norm: Operand | None, width: int, rotary: int) -> Matrices | None:
    if not norm:
        return None
    require_dtype(norm, FLOAT_DTYPES)
    require_shape(norm, "one for each channel of a head", (width,))
    if round_up(rotary, LANE_ELEMENTS) + width - rotary > MAX_NORMED_WIDTH:
        raise UnsupportedError(
            f"{norm.name} is ({width},); a head that is normalised may have {MAX_NORMED_WIDTH} channels, "
            f"with the {rotary} that turn rounded up to a multiple of {LANE_ELEMENTS}: use rms_norm first"
        )
    return as_matrices(norm).transposed


def _lower(
    q: Operand,
    k: Operand,
    cos_sin: Operand,
    positions: Operand,
    q_norm: Operand | None,
    k_norm: Operand | None,
    v: Operand | None,
    k_cache: Operand | None,
    v_cache: Operand | None,
    slots: Operand | None,
    k_scale: Operand | None,
    v_scale: Operand | None,
    out: Output,
    *,
    interleaved: bool,
    eps: float,
) -> list[RopeProblem]:
    rotary, eps = _checked_rotary(q, k, cos_sin, positions), checked_float("eps", eps, least=0)
    check_flag("interleaved", interleaved)
    q_gains, k_gains = (_checked_norm(norm, q.layout.shape[2], rotary) for norm in (q_norm, k_norm))
    keys = values = None
    if k_cache and slots:
        keys, values = checked_writes(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    elif given := [one.name for one in (k_cache, slots, v, v_cache, k_scale, v_scale) if one]:
        raise ShapeError(
            f"{given[0]} is given; it serves the cache write, which needs both k_cache and slots"
        )

    sections = [
        Section(by_head(one), one.layout.shape[1], rotary, gains, write)
        for one, gains, write in ((q, q_gains, None), (k, k_gains, keys))
        if one.layout.size
    ]
    if values:
        sections.append(Section(values.tokens, k.layout.shape[1], 0, None, values))
    arrays = as_matrices(cos_sin), as_matrices(positions), as_matrices(slots) if slots else None
    return [RopeProblem(tuple(sections), *arrays, bool(interleaved), eps)] if sections else []


ROPE = Op(
    rope,
    _lower,
    returns=(),
    mutates=("q", "k", "k_cache", "v_cache"),
    interleaved=("k_cache", "v_cache"),
    varying={
        **dict.fromkeys(("q", "k", "positions", "v", "slots"), slice(1)),
        **dict.fromkeys(
            ("cos_sin", "q_norm", "k_norm", "k_cache", "v_cache", "k_scale", "v_scale"), slice(0)
        ),
    },
)
