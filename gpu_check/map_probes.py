"""Asks the GPU what TMA moves in the modes that we know only from NVIDIA's documents."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import tilewright as tw
from gpu_check import SKIPPED_STATUS
from tilewright.ops.tensor_map.boxes import Box
from tilewright.ops.tensor_map.samples import loaded
from tilewright.runtime.cuda.device import Device

Numbered = Callable[..., tw.Tensor]


class Copy(NamedTuple):
    tensor_map: tw.TensorMap
    coordinates: tuple[int, ...]
    offsets: tuple[int, ...] | None = None


def im2col_corners(numbered: Numbered) -> Iterator[Copy]:
    """cuda.h lists the corners as D, H, W. We pass W first, as CUTLASS and Triton do."""
    for axes in (2, 3):
        lower, upper, tap = (one[-axes:] for one in ((0, -1, -3), (-2, 0, 1), (2, 0, 1)))
        x = numbered(2, *(4, 5, 7)[-axes:], 4)
        yield Copy(
            tw.TensorMap.im2col(x, lower=lower, upper=upper, channels=4, pixels=256), (0, *lower, 0), tap
        )


def element_strides(numbered: Numbered) -> Iterator[Copy]:
    yield Copy(tw.TensorMap.tiled(numbered(7, 9, 8), (5, 7, 8), element_strides=(2, 3, 1)), (1, 2, 0))


def narrow_rows(numbered: Numbered) -> Iterator[Copy]:
    """We take it that a row is padded to the swizzle's width, with bytes that the barrier does not count."""
    for swizzle, cols in ((32, 4), (64, 12), (128, 8)):
        yield Copy(tw.TensorMap.tiled(numbered(24, 32), (19, cols), swizzle=swizzle), (1, 4))


def interleave(numbered: Numbered) -> Iterator[Copy]:
    """We take it that the innermost axis counts whole groups, which lie back to back in shared memory."""
    for nbytes, swizzle in ((16, None), (32, 32)):
        group = nbytes // 4
        x = numbered(2, 3, 5, 9 * group)
        box, steps = (2, 1, 3, 7 * group), (1, 1, 1, 2)
        tiled = tw.TensorMap.tiled(x, box, element_strides=steps, interleave=nbytes, swizzle=swizzle)
        yield Copy(tiled, (0, 1, 1, group))
        unfolding = tw.TensorMap.im2col(
            x, lower=(-1, -2), upper=(0, -1), channels=group, pixels=80, interleave=nbytes, swizzle=swizzle
        )
        yield Copy(unfolding, (0, 1, 2, group), (1, 2))


def _wide(mode: str, pixels: int) -> Callable[[Numbered], Iterator[Copy]]:
    def copies(numbered: Numbered) -> Iterator[Copy]:
        """We take it that a row goes on in the next image, and that all halos follow all other pixels."""
        x = numbered(4, 3, 90, 16)
        for step, offsets in ((1, (0, 0)), (1, (2, 0)), (2, (3, 1))):
            wide = tw.TensorMap.im2col_wide(
                x,
                lower=-1,
                upper=-2,
                channels=16,
                pixels=pixels,
                mode=mode,
                element_strides=(1, 1, step, 1),
                swizzle=64,
            )
            yield Copy(wide, (0, 1, 5, 0), offsets)

    return copies


PROBES = {
    "im2col-corners": im2col_corners,
    "element-strides": element_strides,
    "narrow-rows": narrow_rows,
    "interleave": interleave,
    "im2col-w": _wide("w", 100),
    "im2col-w128": _wide("w128", 128),
}


def _disagreement(copy: Copy) -> str | None:
    """A tiled map also stores, and the box must then read back as it was written."""
    tensor_map, coordinates, offsets = copy
    box, before = Box.to_load(tensor_map._spec, coordinates, offsets), tensor_map.array.numpy()
    expected, tile = loaded(before, box), tensor_map.load(coordinates, offsets).numpy()
    if (tile != expected).any():
        firsts = (values.reshape(-1, 4)[:, 0].tolist() for values in (tile, expected))
        return "each 16 bytes of the load began with element {}, and not with {}".format(*firsts)
    if box.spec.im2col is None:
        tensor_map.store(tw.asarray(-tile, device=tensor_map.array.device), coordinates)
        after = tensor_map.array.numpy()
        if (after != np.where(np.isin(before, tile), -before, before)).any():
            return f"the store changed the elements {before[after != before].tolist()}"
    return None


def run(name: str, device: Device) -> int:
    def numbered(*shape: int) -> tw.Tensor:
        """From 1 on, so that a wrong value says where it came from."""
        values = np.arange(1, np.prod(shape) + 1, dtype=np.int32)
        return tw.asarray(values.reshape(shape), device=device.ordinal)

    try:
        copies = list(PROBES[name](numbered))
    except tw.UnsupportedError as error:
        print(error)
        return SKIPPED_STATUS
    wrong = 0
    for copy in copies:
        # First, so that a hang shows which it was.
        print(*copy, flush=True)
        if disagreement := _disagreement(copy):
            print(disagreement)
            wrong += 1
    print(f"{len(copies) - wrong} of {len(copies)} boxes are as we read NVIDIA's documents")
    return 1 if wrong else 0
