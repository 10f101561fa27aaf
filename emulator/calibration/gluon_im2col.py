"""A Gluon kernel that unfolds images by TMA's im2col mode. Import it in Triton's own environment."""

import numpy as np
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptorIm2Col

from emulator.calibration.device import DeviceArray


@gluon.jit
def unfold_box(source, places, out, rank: gl.constexpr, blocks: gl.constexpr):
    """Each row of `places` holds a box's coordinates, then its offsets, then its first row in `out`."""
    place = places + gl.program_id(0) * (2 * rank - 1)
    at, tap = (), ()
    for axis in gl.static_range(rank):
        at += (gl.load(place + axis),)
    for axis in gl.static_range(rank - 2):
        tap += (gl.load(place + rank + axis).to(gl.int16),)
    box = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.expect(full, source.block_type.nbytes)
    tma.async_load_im2col(source, at, tap, full, box, multicast=blocks > 1)
    mbarrier.wait(full, phase=0)

    pixels: gl.constexpr = source.block_shape[0]
    channels: gl.constexpr = source.block_shape[1]
    spread: gl.constexpr = gl.BlockedLayout(
        [1, 2], [8, 4], [4, 1], [1, 0], cga_layout=[[1, 0]] * (blocks - 1)
    )
    row = gl.load(place + 2 * rank - 2) + gl.arange(0, pixels, gl.SliceLayout(1, spread))[:, None]
    channel = gl.arange(0, channels, gl.SliceLayout(0, spread))[None, :]
    gl.store(out + row * channels + channel, box.load(spread))


def unfold(images, out, *, case):
    """`out` is [taps, output pixels, channels], with the pixels in whole boxes."""
    _, rows, channels = out.shape
    lower = [-pad for pad in case.padding]
    upper = [
        pad - (size - 1) * step
        for pad, size, step in zip(case.padding, case.filter, case.dilation, strict=True)
    ]
    places = []
    for index, tap in enumerate(np.ndindex(case.filter)):
        for row in range(0, rows, case.pixels):
            image, *pixel = np.unravel_index(row, (rows, *case.output))
            base = np.multiply(pixel, case.stride) + lower
            places.append([image, *base, 0, *np.multiply(tap, case.dilation), index * rows + row])

    row_bytes, bits = channels * images.dtype.itemsize, 8 * images.dtype.itemsize
    layout = gl.NVMMASharedLayout(row_bytes // 32 * 32, bits, rank=2, cga_layout=[[0, 0]] * (case.blocks - 1))
    described = TensorDescriptorIm2Col.from_tensor(
        images,
        [case.pixels, channels],
        layout,
        element_strides=[1, *case.stride, 1],
        pixel_box_lower_corner=lower,
        pixel_box_upper_corner=upper,
    )
    described.padding = case.fill  # as an argument, it would ask for a torch dtype
    arguments = (described, DeviceArray.from_numpy(np.int32(places)), out, len(images.shape))
    return unfold_box[(len(places),)](*arguments, case.blocks, num_ctas=case.blocks)
