"""What cuda.h and the PTX manual ask of a tensor map. The driver would say only "invalid value".

Messages number the axes and list their values as an array does, outermost first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.core.arguments import Im2col, MapSpec
from tilewright.errors import ShapeError

ALIGNMENT = 16
MAX_RANK, MAX_BOX, MAX_PIXELS, MAX_ELEMENT_STRIDE = 5, 256, 1024, 8
MAX_EXTENT, STRIDE_LIMIT = 1 << 32, 1 << 40
SWIZZLES, INTERLEAVES, L2_PREFETCHES = (32, 64, 128), (16, 32), (64, 128, 256)

# By mode.
NEEDS = {
    "tiled": "tensor maps need TMA, which GPUs have from 9.0 on",
    "im2col": "tensor maps need TMA, which GPUs have from 9.0 on",
    "w": "wide im2col maps need 10.0 or newer",
    "w128": 'wide im2col maps of mode "w128" need 10.x or 11.x',
}


def has_mode(capability: tuple[int, int], mode: str) -> bool:
    major, _ = capability
    return major in (10, 11) if mode == "w128" else major >= (10 if mode == "w" else 9)


def alignment(spec: MapSpec) -> int:
    """Of the array's address and of its strides, in bytes."""
    return spec.interleave_bytes or ALIGNMENT


def most_offset(rank: int) -> int:
    """Of an im2col load, along each axis."""
    return (1 << _corner_bits(rank - 2)) - 1


def _corner_bits(corners: int) -> int:
    """All the axes share 16 bits."""
    return 16 // corners


def rank_violation(rank: int, im2col: bool, interleaved: bool) -> str | None:
    least, kind = (3, "an im2col") if im2col else (3, "an interleaved") if interleaved else (1, "a tensor")
    return None if least <= rank <= MAX_RANK else f"the rank is {rank}; {kind} map's is {least} to {MAX_RANK}"


def checked(spec: MapSpec) -> MapSpec:
    for violation in violations(spec):
        raise ShapeError(violation)
    return spec


def violations(spec: MapSpec) -> Iterator[str]:
    """Every rule but the alignment of the array's address, which a spec does not hold."""
    if wrong_rank := rank_violation(len(spec.extents), spec.im2col is not None, spec.interleave_bytes > 0):
        yield wrong_rank
        return
    yield from option_violations(spec)
    yield from _of_array(spec)
    if spec.im2col:
        yield from _of_im2col(spec, spec.im2col)
    elif not all(1 <= side <= MAX_BOX for side in spec.box):
        in_groups = ", counting the last in interleaved groups" if spec.interleave_bytes else ""
        yield f"the box is {spec.box[::-1]}{in_groups}; each side must be from 1 to {MAX_BOX}"
    if not spec.interleave_bytes:
        yield from _of_rows(spec)


def option_violations(spec: MapSpec) -> Iterator[str]:
    for name, value, choices in (
        ("swizzle", spec.swizzle_bytes, SWIZZLES),
        ("interleave", spec.interleave_bytes, INTERLEAVES),
        ("l2_prefetch", spec.l2_prefetch_bytes, L2_PREFETCHES),
    ):
        if value and value not in choices:
            yield f"{name} is {value}; it must be None or one of {choices} bytes"
    if spec.interleave_bytes == 32 and spec.swizzle_bytes != 32:
        yield f"swizzle is {spec.swizzle_bytes or None}; interleave=32 needs swizzle=32"
    if spec.nan_fill and (spec.nan_fill.fraction_bits is None or spec.nan_fill.size == 1):
        yield f'fill="nan" needs float16, bfloat16, float32 or float64, not {spec.nan_fill}'
    if (steps := spec.element_strides) and (min(steps) < 1 or max(steps) > MAX_ELEMENT_STRIDE):
        yield f"element_strides is {steps[::-1]}; each must be from 1 to {MAX_ELEMENT_STRIDE}"
    elif steps and steps[0] != 1 and not spec.interleave_bytes:
        yield f"element_strides is {steps[::-1]}; the last must be 1, since TMA ignores it without interleave"


def _of_array(spec: MapSpec) -> Iterator[str]:
    if not all(1 <= extent <= MAX_EXTENT for extent in spec.extents):
        yield f"the shape is {spec.extents[::-1]}; each size must be from 1 to 2^32"
    multiple = alignment(spec)
    for axis, stride in enumerate(reversed(spec.byte_strides)):
        if stride % multiple or not 0 < stride < STRIDE_LIMIT:
            yield (
                f"axis {axis} has a stride of {stride} bytes; it must be a positive multiple of {multiple}, "
                "under 2^40"
            )


def _of_rows(spec: MapSpec) -> Iterator[str]:
    row_bytes = spec.box[0] * spec.element_bytes
    if row_bytes % ALIGNMENT or 0 < spec.swizzle_bytes < row_bytes:
        found = f"the box's inner side is {spec.box[0]} elements, {row_bytes} bytes"
        if row_bytes % ALIGNMENT:
            yield f"{found}; it must be a multiple of {ALIGNMENT} bytes"
        else:
            yield f"{found}; it must be no wider than the swizzle, {spec.swizzle_bytes} bytes"


def _of_im2col(spec: MapSpec, corners: Im2col) -> Iterator[str]:
    for name, count, most in zip(("channels", "pixels"), spec.box, (MAX_BOX, MAX_PIXELS), strict=True):
        if not 1 <= count <= most:
            yield f"{name} is {count}; it must be from 1 to {most}"
    limit = 1 << (_corner_bits(len(corners.lower)) - 1)
    for name, corner in (("lower", corners.lower), ("upper", corners.upper)):
        if min(corner) < -limit or max(corner) >= limit:
            allowed = f"at rank {len(spec.extents)} each must be from {-limit} to {limit - 1}"
            yield f"{name} is {corner[::-1]}; {allowed}"
    if not all(bases := filter_bases(spec, corners)):
        yield (
            f"lower {corners.lower[::-1]} and upper {corners.upper[::-1]} leave a bounding box of "
            f"{tuple(map(len, bases[::-1]))} pixels; each side must be at least 1"
        )
    if corners.wide and spec.swizzle_bytes < 64:
        yield f"swizzle is {spec.swizzle_bytes or None}; a wide im2col map needs 64 or 128"
    if corners.wide and spec.interleave_bytes:
        yield f"interleave is {spec.interleave_bytes}; a wide im2col map cannot be interleaved"
    if corners.wide == "w128" and spec.box[1] != 128:
        yield f'pixels is {spec.box[1]}; mode "w128" always loads 128'


def filter_bases(spec: MapSpec, corners: Im2col) -> Sequence[range]:
    """An im2col map's bounding box, W first."""
    sizes = spec.extents[0 if spec.interleave_bytes else 1 :]
    return [range(low, size + up) for low, up, size in zip(corners.lower, corners.upper, sizes, strict=False)]
