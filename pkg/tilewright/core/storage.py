"""What the fast kernels ask of an array's storage, in the words of the caller who could change it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tilewright.core.kernel import SlowPath
from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.core.matrices import Matrices


def first_fault(
    checks: Iterable[Callable[[Matrices], SlowPath | None]], arrays: Sequence[Matrices]
) -> SlowPath | None:
    return next(filter(None, (check(one) for check in checks for one in arrays)), None)


def past_limits(arrays: Sequence[Matrices]) -> SlowPath:
    """For arrays in which no check finds a fault."""
    names = " and ".join(one.name for one in arrays)
    cause = f"the fast kernels cannot address {names}, which are too large or are broadcast"
    return SlowPath("limits", cause, "make them contiguous, or split the call")


def as_stored(matrices: Matrices) -> Matrices:
    """With its contiguous axis last, if it has one."""
    return matrices.transposed if matrices.transposed.is_row_major and not matrices.is_row_major else matrices


def why_no_vectors(stored: Matrices) -> SlowPath | None:
    """Why its rows cannot be moved 16 bytes at a time, from their starts on."""
    name, dtype = stored.name, stored.dtype
    if not stored.is_row_major:
        return SlowPath(
            f"{name} strided",
            f"{name} has a stride of {stored.col_stride} along an axis where the fast kernels need 1",
            f"make {name} contiguous",
        )
    for stride in (stored.row_stride, *stored.batch_strides):
        if stride * dtype.size % WIDEST_ALIGNMENT:
            return SlowPath(
                f"{name} unaligned",
                f"{name} has a stride of {stride} elements of {dtype}, and the fast kernels need rows that "
                f"start on multiples of {WIDEST_ALIGNMENT} bytes",
                _padding(stored),
            )
    if stored.alignment < WIDEST_ALIGNMENT:
        return SlowPath(
            f"{name} offset",
            f"{name} has an address that is aligned to {stored.alignment} bytes, and the fast kernels need "
            f"{WIDEST_ALIGNMENT}",
            f"copy {name}, or slice it from a multiple of {WIDEST_ALIGNMENT // dtype.size} elements",
        )
    return None


def why_ragged(stored: Matrices) -> SlowPath | None:
    if stored.cols * stored.dtype.size % WIDEST_ALIGNMENT == 0:
        return None
    cause = (
        f"{stored.name} has rows of {stored.cols} elements of {stored.dtype}, and the fast kernels need rows "
        f"that end on multiples of {WIDEST_ALIGNMENT} bytes"
    )
    return SlowPath(f"{stored.name} unaligned", cause, _padding(stored))


def why_no_map(stored: Matrices) -> SlowPath | None:
    """Why TMA could not walk it, aligned though it is."""
    least = min(stored.row_stride, *stored.batch_strides)
    if least >= 0 and (stored.rows <= 1 or stored.row_stride >= stored.cols):
        return None
    return SlowPath(
        f"{stored.name} repeats",
        f"{stored.name} has a stride of {least if least < 0 else stored.row_stride}, so it runs backwards or "
        "repeats its elements, which the fast kernels' loads cannot",
        f"make {stored.name} contiguous",
    )


def _padding(stored: Matrices) -> str:
    return f"pad the rows of {stored.name} to a multiple of {WIDEST_ALIGNMENT // stored.dtype.size} elements"
