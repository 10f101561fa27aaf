"""tw.write_kv_cache."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.config import Config
from tilewright.core.hints import ArrayLike, StreamLike
from tilewright.core.kv_cache import Write, checked_writes
from tilewright.core.lowering import Operand, Output
from tilewright.core.matrices import Matrices, as_matrices
from tilewright.runtime.op import Op


def write_kv_cache(
    k: ArrayLike,
    v: ArrayLike | None,
    k_cache: ArrayLike,
    v_cache: ArrayLike | None,
    slots: ArrayLike,
    *,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> None:
    """Writes new keys and values to their slots in a paged KV cache, in one launch.

    Args:
        k: `[T, Hk, D]`, in float16, bfloat16 or float32.
        v: `[T, Hk, Dv]`, or None to write keys alone, as MLA does.
        k_cache: A pool of pages `[P, page_size, Hk, D]`, with any strides, in one of those dtypes or
            float8_e4m3fn. What is too large for float8_e4m3fn is stored as its largest value.
        v_cache: The same for v, or None with it. The two caches may be interleaved views of one array.
        slots: int32 or int64 `[T]`: each token's `page * page_size + offset`. A slot outside the pool, such
            as -1, is skipped. A slot that is named twice gets a mixture of its tokens.
        k_scale: float32 `[1]` or `[Hk]`. The cache gets `k / k_scale`, and `varlen_attention` undoes that.
        v_scale: The same for v.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Raises:
        ShapeError: The operands' shapes do not match.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> k, cache = tw.asarray([[[1.0]], [[2.0]]], "float16"), tw.zeros((2, 2, 1, 1), "float16")
        >>> tw.write_kv_cache(k, None, cache, None, tw.asarray([2, -1], "int32"))
        >>> cache.numpy().ravel().tolist()
        [0.0, 0.0, 1.0, 0.0]
    """
    WRITE_KV_CACHE.run((k, v, k_cache, v_cache, slots, k_scale, v_scale), (config,), None, stream)


@dataclass(frozen=True)
class WriteProblem:
    writes: tuple[Write, ...]
    slots: Matrices
    heads: int

    op = "write_kv_cache"
    flops = 0
    batch_invariant = True  # whatever the config

    def nominal(self, tile_m: int) -> WriteProblem:
        """See PieceKernel.cost."""
        return self

    @property
    def nbytes(self) -> int:
        each = sum(new.cols * (new.dtype.size + cache.dtype.size) for new, cache, *_ in self.writes)
        return self.slots.rows * (self.heads * each + self.slots.dtype.size)

    @property
    def key(self) -> str:
        writes = (
            f"{new.cols} {new.dtype.short} {new.layout_key} to {cache.dtype.short} {cache.layout_key}"
            for new, cache, *_ in self.writes
        )
        return f"write_kv_cache {self.slots.rows}x{self.heads} {', '.join(writes)}"


def _lower(
    k: Operand,
    v: Operand | None,
    k_cache: Operand,
    v_cache: Operand | None,
    slots: Operand,
    k_scale: Operand | None,
    v_scale: Operand | None,
    out: Output,
) -> list[WriteProblem]:
    writes = tuple(filter(None, checked_writes(k, v, k_cache, v_cache, slots, k_scale, v_scale)))
    return [WriteProblem(writes, as_matrices(slots), k.layout.shape[1])] if writes else []


WRITE_KV_CACHE = Op(
    write_kv_cache,
    _lower,
    returns=(),
    mutates=("k_cache", "v_cache"),
    interleaved=("k_cache", "v_cache"),
    varying={
        **dict.fromkeys(("k", "v", "slots"), slice(1)),
        **dict.fromkeys(("k_cache", "v_cache", "k_scale", "v_scale"), slice(0)),
    },
)
