"""mma.sync, wgmma, ldmatrix and stmatrix against NumPy, with the fragments as the PTX manual draws them."""

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.engine.kernels import assert_right, execute, registers

TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
PAIRINGS = [
    ("f16", "f32"),
    ("f16", "f16"),
    ("bf16", "f32"),
    ("tf32", "f32"),
    ("e4m3", "f32"),
    ("e5m2", "f16"),
]


def small_integers(shape, name, seed):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32).astype(TYPES[name])


def fragments(matrix, run_length):
    """The words of each thread. It holds runs of `run_length` elements, in a row and in the one 8 below."""
    rows, columns = matrix.shape
    threads = []
    for thread in range(max(32, 2 * rows)):
        row, place = thread // 32 * 16 + thread % 32 // 4, thread % 4
        starts = range(place * run_length, columns, 4 * run_length)
        own_rows = [row, row + 8] if rows > 8 else [row]
        threads.append(np.concatenate([matrix[r, s : s + run_length] for s in starts for r in own_rows]))
    return np.stack(threads).view(np.uint32)


def operand_fragments(matrix):
    return fragments(matrix, 4 // matrix.itemsize)


def load_registers(first, count, offset=0):
    loads = "".join(f"ld.global.b32 r{first + i}, [d0 + {offset + 4 * i}];" for i in range(count))
    return f"mad.wide.u32 d0, thread, {4 * count}, data; {loads}"


def store_registers(first, count):
    stores = "".join(f"st.global.b32 [d0 + {4 * i}], r{first + i};" for i in range(count))
    return f"mad.wide.u32 d0, thread, {4 * count}, out; {stores}"


def product(a, b, c):
    return (a.astype(np.float64) @ b.astype(np.float64).T + c.astype(np.float64)).astype(c.dtype)


@pytest.mark.parametrize(("name", "accumulator"), PAIRINGS)
@pytest.mark.parametrize("depth_bytes", [16, 32])
def test_mma_sync(name, accumulator, depth_bytes):
    k = depth_bytes // np.dtype(TYPES[name]).itemsize
    a, b, c = (
        small_integers((16, k), name, 0),
        small_integers((8, k), name, 1),
        small_integers((16, 8), accumulator, 2),
    )
    words = [operand_fragments(a), operand_fragments(b), fragments(c, 2)]
    in_a, in_b, in_c = (each.shape[1] for each in words)
    body = f"""
        {load_registers(0, in_a + in_b + in_c)}
        mma.sync.aligned.m16n8k{k}.row.col.{accumulator}.{name}.{name}.{accumulator}
            {registers(20, in_c)}, {registers(0, in_a)},
            {registers(in_a, in_b)}, {registers(in_a + in_b, in_c)};
        {store_registers(20, in_c)}
    """
    out, launch = execute(body, np.hstack(words), out=np.zeros_like(words[2]))
    np.testing.assert_array_equal(out.view(c.dtype), fragments(product(a, b, c), 2).view(c.dtype))
    assert launch.tensor_flops == 2 * 16 * 8 * k
    assert launch.modes == [f"mma m16n8k{k} {name} into {accumulator}"]


def seen_by_mma(name, depth, a_words, one):
    """The first element of A, as the tensor core sees it: B has a 1 in its corner, and zeros elsewhere."""
    body = f"""
        ld.global.b32 r0, [data];
        selp.b32 r0, r0, 0, leader;
        selp.b32 r1, {one}, 0, leader;
        mma.sync.aligned.m16n8k{depth}.row.col.f32.{name}.{name}.f32
            {registers(4, 4)}, {{r0, 0}}, {{r1}}, {{0, 0, 0, 0}};
        @leader st.global.b32 [out], r4;
    """
    return execute(body, a_words, out=np.zeros(1, np.float32))[0]


def test_tensor_cores_truncate_float32():
    assert seen_by_mma("tf32", 4, np.float32([2 - 2**-23]), 0x3F800000) == 2 - 2**-10


@pytest.mark.parametrize("value", [2**-24, -(2**-15), 2**-14, 65504, -np.inf, np.nan])
def test_every_kind_of_float16_is_read(value):
    np.testing.assert_array_equal(seen_by_mma("f16", 8, np.float16([value, 0]), 0x3C00), value)


def in_shared_memory(matrix, k_major, width, start):
    """The bytes of a [lines, k] matrix in a canonical layout of the manual, and its descriptor."""
    rows = np.ascontiguousarray(matrix if k_major else matrix.T).view(np.uint8)
    row, byte = np.indices(rows.shape)
    span = width or 16
    next_atom_across = 8 * span
    next_atom_down = next_atom_across * -(-rows.shape[1] // span)
    address = row // 8 * next_atom_down + byte // span * next_atom_across + row % 8 * span + byte % span
    address ^= (address >> 7) % (span // 16) << 4
    image = np.zeros(8192, np.uint8)
    image[address] = rows

    leading, stride = next_atom_across, next_atom_down
    if not k_major and width == 0:
        leading, stride = stride, leading
    return image, start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | [0, 128, 64, 32].index(width) << 62


def run_wgmma(
    name, accumulator, *, n=24, width=128, k_major=(True, True), a_in_registers=False, scales=(1, 1, 1)
):
    k = 32 // np.dtype(TYPES[name]).itemsize
    a, b, c = (
        small_integers((64, k), name, 0),
        small_integers((n, k), name, 1),
        small_integers((64, n), accumulator, 2),
    )
    a_image, a_descriptor = in_shared_memory(a, k_major[0], width, 1024)
    b_image, b_descriptor = in_shared_memory(b, k_major[1], width, 1024 + 8192)
    words = np.hstack([operand_fragments(a), fragments(c, 2)])
    in_c = words.shape[1] - 4
    transposes = [int(not major) for major in k_major[a_in_registers:]] if a.itemsize == 2 else []
    body = f"""
        mad.wide.u32 d0, thread, 128, data;
        mad.lo.u32 r0, thread, 128, tile;
        {"".join(f"cp.async.cg.shared.global [r0 + {i}], [d0 + {i}], 16;" for i in range(0, 128, 16))}
        cp.async.wait_all;
        fence.proxy.async;
        bar.sync 0;
        {load_registers(0, 4 + in_c, 16384)}
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{n}k{k}.{accumulator}.{name}.{name} {registers(4, in_c)},
            {registers(0, 4) if a_in_registers else a_descriptor}, {b_descriptor},
            {", ".join(map(str, [*scales, *transposes]))};
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        {store_registers(4, in_c)}
    """
    data = np.concatenate([a_image, b_image, words.view(np.uint8).ravel()])
    keep_c, a_sign, b_sign = scales
    expected = fragments(product(a.astype(float) * a_sign * b_sign, b, c * keep_c), 2).view(c.dtype)
    assert_right(body, expected, data, out=np.zeros_like(expected), block=128)
    return execute(body, data, out=expected, block=128)[1]


@pytest.mark.parametrize(("name", "accumulator"), PAIRINGS)
@pytest.mark.parametrize("a_in_registers", [False, True])
def test_wgmma_types(name, accumulator, a_in_registers):
    launch = run_wgmma(name, accumulator, a_in_registers=a_in_registers)
    assert (f"wgmma {name} A registers" in launch.modes) == a_in_registers


@pytest.mark.parametrize("width", [0, 32, 64, 128])
@pytest.mark.parametrize("k_major", [(True, False), (False, True)])
def test_wgmma_layouts(width, k_major):
    run_wgmma("f16", "f32", n=64, width=width, k_major=k_major)


@pytest.mark.parametrize("scales", [(0, 1, 1), (1, -1, 1), (1, -1, -1)])
def test_wgmma_scales(scales):
    run_wgmma("f16", "f32", scales=scales)


def test_wgmma_counters():
    launch = run_wgmma("bf16", "f32", n=256, width=32, k_major=(True, False))
    assert launch.tensor_flops == 2 * 64 * 256 * 16
    assert launch.modes == ["wgmma bf16 A K-major swizzle32", "wgmma bf16 B MN-major swizzle32"]


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("suffix", ["", ".trans"])
def test_matrix_loads_and_stores(count, suffix):
    matrices = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    held = np.hstack([operand_fragments(matrix.T if suffix else matrix) for matrix in matrices[:count]])
    modifiers = f"sync.aligned.m8n8.x{count}{suffix}.shared.b16"
    loads = f"""
        {load_registers(0, 4)}
        mad.lo.u32 r9, lane, 16, tile;
        st.shared.v4.b32 [r9], {registers(0, 4)};
        bar.warp.sync -1;
        ldmatrix.{modifiers} {registers(0, count)}, [r9];
        {store_registers(0, count)}
    """
    assert_right(loads, held, matrices, out=np.zeros_like(held))

    stores = f"""
        {load_registers(0, count)}
        mad.lo.u32 r9, lane, 16, tile;
        stmatrix.{modifiers} [r9], {registers(0, count)};
        bar.warp.sync -1;
        ld.shared.v4.b32 {registers(0, 4)}, [r9];
        {store_registers(0, 4)}
    """
    matrices[count:] = 0xFFFF
    assert_right(stores, matrices, held, out=np.zeros_like(matrices))
