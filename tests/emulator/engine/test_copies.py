"""What TMA and cp.async move, and where it lands."""

import numpy as np
import pytest

from emulator.api import TensorMap
from tests.emulator.engine.kernels import assert_caught, assert_right, changed, execute, wait


def tensor_operand(corner):
    return f"[map, {{{', '.join(map(str, reversed(corner)))}}}]"


def each_byte(count, code):
    """Runs `code` with r1 at a byte of `tile`, and d1 at the same offset from d0."""
    return f"""
        mov.u32 r0, lane;
    next:
        setp.lt.u32 p0, r0, {count};
        add.u32 r1, tile, r0;
        mad.wide.u32 d1, r0, 1, d0;
        {code}
        add.u32 r0, r0, 32;
        @p0 bra next;
    """


def loading(copy, count):
    """Runs `copy`, which signals `full`, and dumps `count` bytes of shared memory."""
    return f"""
        .shared .b64 full;
        @leader mbarrier.init.shared.b64 [full], 1;
        fence.mbarrier_init.release.cluster;
        bar.sync 0;
        @leader mbarrier.arrive.expect_tx.shared.b64 _, [full], {count};
        @leader {copy};
        {wait("[full]", 0)}
        mov.b64 d0, out;
        {each_byte(count, "@p0 ld.shared.u8 r2, [r1]; @p0 st.global.u8 [d1], r2;")}
    """


def box_load(corner, count, place="tile"):
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cta.global.mbarrier::complete_tx::bytes"
    return loading(f"{opcode} [{place}], {tensor_operand(corner)}, [full]", count)


def box_store(corner, count):
    return f"""
        mov.b64 d0, data;
        {each_byte(count, "@p0 ld.global.u8 r2, [d1]; @p0 st.shared.u8 [r1], r2;")}
        fence.proxy.async;
        bar.sync 0;
        @leader cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group
            {tensor_operand(corner)}, [tile];
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group 0;
    """


def numbered(shape, dtype=np.uint16):
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)


def assert_loads(tensor_map, corner, expected, **launch):
    body = box_load(corner, expected.nbytes)
    assert_right(body, expected, out=np.zeros_like(expected), tensor_map=tensor_map, **launch)


@pytest.mark.parametrize("rank", range(1, 6))
@pytest.mark.parametrize("start", [-1, 0, 1])
def test_a_box_is_filled_with_zeros_outside_its_tensor(rank, start):
    tensor = numbered((3, 2, 3, 2, 16)[-rank:])
    box, corner = (2, 2, 3, 2, 16)[-rank:], (*[start] * (rank - 1), 8 * start)
    window = tuple(slice(8 + first, 8 + first + size) for first, size in zip(corner, box, strict=True))
    assert_loads(TensorMap(tensor, box), corner, np.pad(tensor, 8)[window].copy())


@pytest.mark.parametrize("width", [32, 64, 128])
def test_swizzles_follow_the_row_of_128_bytes(width):
    tensor = numbered((16, width // 2))
    chunks = tensor.reshape(-1, 8)
    index = np.arange(len(chunks))
    assert_loads(TensorMap(tensor, tensor.shape, width), (0, 0), chunks[index ^ index // 8 % (width // 16)])


def test_a_narrow_row_takes_the_swizzle_s_width_but_counts_only_its_own_bytes():
    tensor = numbered((8, 8))
    dump = each_byte(128, "@p0 ld.shared.u8 r2, [r1]; @p0 st.global.u8 [d1], r2;")
    # Row r has one chunk, which lands in place r of line r.
    diagonal = dump.replace(
        "add.u32 r1, tile, r0;", "add.u32 r1, tile, r0; shr.u32 r3, r0, 4; mad.lo.u32 r1, r3, 128, r1;"
    )
    body = changed(box_load((0, 0), 128), dump, diagonal)
    assert_right(body, tensor, out=np.zeros_like(tensor), tensor_map=TensorMap(tensor, (8, 8), swizzle=128))


def im2col_load(base, offsets, mode="im2col"):
    plain = changed(box_load(base, 64), ".global.mbarrier", f".global.{mode}.mbarrier")
    return changed(plain, "], [full]", f"], [full], {{{', '.join(map(str, reversed(offsets)))}}}")


def test_im2col_wraps_at_the_bounding_box_and_then_adds_the_tap():
    images = numbered((2, 2, 3, 8))
    tensor_map = TensorMap(images, (4, 8), corners=((0, -1), (0, -2)))
    expected = np.stack([images[0, 1, 1], images[1, 0, 0], images[1, 0, 1], images[1, 1, 0]])
    assert_right(
        im2col_load((0, 1, 0, 0), (0, 1)), expected, out=np.zeros_like(expected), tensor_map=tensor_map
    )


@pytest.mark.parametrize(
    ("body", "target", "message"),
    [
        (im2col_load((0, 0, 1, 0), (0, 0)), "sm_90a", "base, 1, is outside the bounding box"),
        (im2col_load((0, -1, 0, 0), (0, 0)), "sm_90a", "base, -1, is outside the bounding box"),
        (im2col_load((0, 0, 0, 0), (256, 0)), "sm_90a", "offset, 256, is not under 256"),
        (im2col_load((0, 0, 0, 1), (0, 0)), "sm_90a", "innermost coordinate, 1, is not aligned"),
        (im2col_load((0, 0, 0, 0), (0,)), "sm_90a", "has 1 elements and needs 2"),
        (box_load((0, 0, 0, 0), 64), "sm_90a", "is im2col, not tiled"),
        (im2col_load((0, 0, 0, 0), (0, 0), "im2col::w"), "sm_90a", "sm_100"),
        (im2col_load((0, 0, 0, 0), (0, 0), "im2col::w"), "sm_120a", "is im2col, not im2col::w"),
        (im2col_load((0, 0, 0, 0), (0, 0), "im2col::w::128"), "sm_120a", "does not have this mode"),
    ],
    ids=range(9),
)
def test_misuse_of_an_im2col_map(body, target, message):
    tensor_map = TensorMap(numbered((2, 2, 3, 8)), (4, 8), corners=((0, -1), (0, -2)))
    gpu = "h100" if target == "sm_90a" else "rtx5090"
    assert_caught(body, message, tensor_map=tensor_map, target=target, gpu=gpu)


def test_element_strides_skip_rows():
    tensor = numbered((9, 8))
    assert_loads(TensorMap(tensor, (7, 8), element_strides=(3, 1)), (1, 0), tensor[1:8:3].copy())


def test_nan_fill():
    tensor = numbered((1, 4), np.float32)
    expected = np.concatenate([tensor, np.full_like(tensor, np.nan)])
    assert_loads(TensorMap(tensor, (2, 4), nan_fill=True), (0, 0), expected)


def test_loads_on_sm_120():
    tensor = numbered((2, 8))
    assert_loads(TensorMap(tensor, (2, 8)), (0, 0), tensor, target="sm_120a", gpu="rtx5090")


def test_a_linear_bulk_copy():
    data = numbered(24)
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [data], 48, [full]"
    assert_right(loading(copy, 48), data, data, out=np.zeros_like(data))


def test_only_bytes_inside_the_tensor_are_counted():
    tensor_map = TensorMap(numbered((4, 32)), (8, 32), swizzle=64)
    _, launch = execute(box_load((1, 8), 512), out=np.zeros(512, np.uint8), tensor_map=tensor_map)
    assert launch.global_bytes_read == 3 * 24 * 2
    assert launch.modes == ["tma load tiled 2-byte swizzle64"]


def test_a_store_clips_rows_but_overruns_to_16_bytes():
    tensor, tile = np.zeros((4, 24), np.uint16), numbered((4, 24))
    execute(box_store((1, 0), tile.nbytes), tile, tensor_map=TensorMap(tensor, (4, 24), shape=(3, 11)))
    expected = np.zeros_like(tensor)
    expected[1:3, :16] = tile[:2, :16]
    np.testing.assert_array_equal(tensor, expected)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_a_swizzled_copy_of_16_byte_groups_is_a_fault(swizzle):
    tensor_map = TensorMap(numbered((2, 2, 8)), (1, 1, 8), swizzle=swizzle, interleave=16)
    assert_caught(box_load((0, 0, 0), 128), "cannot be swizzled", tensor_map=tensor_map)


def test_an_overrun_past_the_allocation_is_a_fault():
    tensor_map = TensorMap(np.zeros(11, np.uint16), (16,))
    assert_caught(box_store((0,), 32), "run past the end", numbered(16), tensor_map=tensor_map)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (box_load((0, 4), 1024), "innermost coordinate, 4, is not aligned"),
        (box_load((0, 0, 0), 1024), "has rank 2, not 3"),
        (box_load((0, 0), 1024, "tile + 512"), "not aligned to 1024"),
        (box_load((0, 0), 1024, "tile + 16384"), "outside the block's shared memory"),
        (box_load((0, 0), 1024).replace("[map,", "[out,"), "not an encoded tensor map"),
        (box_store((-1, 0), 16), "negative coordinate"),
    ],
    ids=range(6),
)
def test_misuse_of_a_tensor_map(body, message):
    assert_caught(body, message, tensor_map=TensorMap(numbered((8, 64)), (8, 64), swizzle=128))


@pytest.mark.parametrize(
    ("operand", "kept"), [("", [4, 4]), (", 3", [3, 3]), (", r1", [0, 1]), (", leader", [0, 4])]
)
def test_cp_async_fills_with_zeros(operand, kept):
    body = f"""
        mov.u32 r1, lane;
        cp.async.ca.shared.global [slot], [data], 4{operand};
        cp.async.wait_all;
        ld.shared.u32 r0, [slot];
        st.global.u32 [mine], r0;
    """
    assert_right(body, [0x04030201 % 256**count for count in kept], np.uint8([1, 2, 3, 4]), block=2)
