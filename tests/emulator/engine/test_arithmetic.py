"""Instructions on registers, against NumPy and Python's integers."""

import operator

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.engine.kernels import execute

COUNT = 1024
INTEGER_TYPES = {
    "u16": np.uint16,
    "u32": np.uint32,
    "u64": np.uint64,
    "s16": np.int16,
    "s32": np.int32,
    "s64": np.int64,
}
FLOAT_TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def evaluate(code, dtype, *inputs, **launch):
    """Runs `code` in one thread for each element. It reads `a`, `b` and `c`, and writes `result`."""
    count, bits = len(inputs[0]), 8 * np.dtype(dtype).itemsize
    data = np.stack([array.view(f"u{array.itemsize}").astype(np.uint64) for array in inputs], axis=1)
    loads = "".join(
        f".reg .b{8 * array.itemsize} {name}; ld.global.b{8 * array.itemsize} {name}, [d0 + {8 * index}];"
        for index, (name, array) in enumerate(zip("abc", inputs, strict=False))
    )
    body = f"""
        .reg .b{bits} result;
        mad.wide.u32 d0, thread, {8 * len(inputs)}, data;
        {loads}
        {code};
        mad.wide.u32 d0, thread, {bits // 8}, out;
        st.global.b{bits} [d0], result;
    """
    return execute(body, data, out=np.zeros(count, dtype), block=count, **launch)[0]


def integers(dtype, seed):
    """All pairs of edge values when seeds 0 and 1 are zipped, then random values of every size."""
    info, random = np.iinfo(dtype), np.random.default_rng(seed)
    edges = np.array([0, 1, 2, -1, -2, info.min, info.max, info.max // 2 + 1], object)
    head = np.repeat(edges, 8) if seed == 0 else np.tile(edges, 8)
    tail = random.integers(info.min, info.max, COUNT - 64, dtype) >> random.integers(
        0, info.bits, COUNT - 64, dtype
    )
    return np.concatenate([wrapped(head, dtype), tail])


def floats(dtype, seed):
    info, random = ml_dtypes.finfo(dtype), np.random.default_rng(seed)
    edges = np.array([0, -0.0, 1, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal], dtype)
    head = np.repeat(edges, 8) if seed == 0 else np.tile(edges, 8)
    tail = random.normal(size=COUNT - 64) * 2.0 ** random.integers(-26, 18, COUNT - 64)
    return np.concatenate([head, tail.astype(dtype)])


def wrapped(values, dtype):
    size = np.dtype(dtype).itemsize
    return np.array([int(value) % 256**size for value in values], f"u{size}").view(dtype)


def exactly(function, dtype, *inputs):
    return wrapped(map(function, *(array.tolist() for array in inputs)), dtype)


def assert_same_floats(found, expected):
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(found, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("name", INTEGER_TYPES)
def test_integer_arithmetic(name):
    dtype = INTEGER_TYPES[name]
    a, b, bits = integers(dtype, 0), integers(dtype, 1), np.iinfo(dtype).bits
    for opcode, function in {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "min": min,
        "max": max,
        "mul.hi": lambda a, b: a * b >> bits,
    }.items():
        found = evaluate(f"{opcode}.{name} result, a, b", dtype, a, b)
        np.testing.assert_array_equal(found, exactly(function, dtype, a, b), opcode)

    b[b == 0] = 3
    for opcode, function in {"div": quotient, "rem": lambda a, b: a - quotient(a, b) * b}.items():
        found = evaluate(f"{opcode}.{name} result, a, b", dtype, a, b)
        np.testing.assert_array_equal(found, exactly(function, dtype, a, b), opcode)


@pytest.mark.parametrize(("narrow", "wide"), [("s16", "s32"), ("u16", "u32"), ("s32", "s64"), ("u32", "u64")])
def test_wide_multiply_add(narrow, wide):
    dtype = INTEGER_TYPES[wide]
    inputs = integers(INTEGER_TYPES[narrow], 0), integers(INTEGER_TYPES[narrow], 1), integers(dtype, 2)
    found = evaluate(f"mad.wide.{narrow} result, a, b, c", dtype, *inputs)
    np.testing.assert_array_equal(found, exactly(lambda a, b, c: a * b + c, dtype, *inputs))


@pytest.mark.parametrize("name", INTEGER_TYPES)
def test_shifts_clamp_their_count(name):
    dtype = INTEGER_TYPES[name]
    a, counts = integers(dtype, 0), np.arange(COUNT, dtype=np.uint32) % 70
    found = evaluate(f"shr.{name} result, a, b", dtype, a, counts)
    np.testing.assert_array_equal(found, exactly(operator.rshift, dtype, a, counts))
    found = evaluate(f"shl.b{name[1:]} result, a, b", dtype, a, counts)
    np.testing.assert_array_equal(found, exactly(operator.lshift, dtype, a, counts))


def signed(value, bits=32):
    return value % 2**bits - (value >> (bits - 1) & 1) * 2**bits


def permuted(a, b, selectors):
    source = (b << 32 | a).to_bytes(8, "little")
    picks = [selectors >> 4 * index & 15 for index in range(4)]
    return int.from_bytes(bytes(255 * (source[n - 8] >> 7) if n > 7 else source[n] for n in picks), "little")


@pytest.mark.parametrize(
    ("code", "function"),
    [
        ("lop3.b32 result, a, b, c, 0xCA", lambda a, b, c: a & b | ~a & c),
        ("and.b32 r0, a, b; not.b32 r0, r0; xor.b32 result, r0, c", lambda a, b, c: ~(a & b) ^ c),
        ("shf.l.wrap.b32 result, a, b, c", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        ("shf.r.clamp.b32 result, a, b, c", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        ("prmt.b32 result, a, b, c", permuted),
        ("bfe.u32 result, a, 28, 9", lambda a, b, c: a >> 28),
        ("bfe.s32 result, a, 3, 5", lambda a, b, c: signed(a >> 3, 5)),
        ("bfe.s32 result, a, 40, 5", lambda a, b, c: -(a >> 31)),
        ("bfi.b32 result, a, b, 8, 4", lambda a, b, c: b & ~0xF00 | a << 8 & 0xF00),
        ("popc.b32 result, a", lambda a, b, c: a.bit_count()),
        ("clz.b32 result, a", lambda a, b, c: 32 - a.bit_length()),
        ("bfind.u32 result, a", lambda a, b, c: a.bit_length() - 1),
        ("brev.b32 result, a", lambda a, b, c: int(f"{a:032b}"[::-1], 2)),
        ("abs.s32 result, a", lambda a, b, c: abs(signed(a))),
        ("mov.b32 {h0, h1}, a; mov.b32 result, {h1, h0}", lambda a, b, c: a >> 16 | a << 16),
        (
            "setp.lt.s32 p0, a, b; selp.b32 result, a, c, p0",
            lambda a, b, c: a if signed(a) < signed(b) else c,
        ),
        ("setp.hs.u32 p0|p1, a, b; selp.b32 result, 1, 0, p1", lambda a, b, c: a < b),
        (
            "setp.eq.b32 p0, a, b; setp.gt.and.u32 p0, a, c, !p0; selp.b32 result, 1, 0, p0",
            lambda a, b, c: a > c and a != b,
        ),
        ("add.u32 r0, a, b; shr.u32 result, r0, 1", lambda a, b, c: (a + b) % 2**32 // 2),
        ("add.cc.u32 r0, a, b; addc.u32 result, c, 0", lambda a, b, c: c + (a + b >> 32)),
        ("sub.cc.u32 r0, a, b; subc.u32 result, c, 0", lambda a, b, c: c - (a < b)),
        ("mad.lo.cc.u32 r0, a, b, c; madc.hi.u32 result, a, b, 0", lambda a, b, c: a * b + c >> 32),
        (
            "mad.lo.cc.s32 r0, a, b, c; madc.hi.s32 result, a, b, 0",
            lambda a, b, c: signed(a) * signed(b) + c >> 32,
        ),
        ("mad.hi.cc.u32 r0, a, b, c; addc.u32 result, 0, 0", lambda a, b, c: (a * b >> 32) + c >> 32),
        (
            "add.cc.u32 r0, a, b; madc.lo.cc.u32 r0, a, b, c; addc.u32 result, r0, 0",
            lambda a, b, c: sum(divmod(a * b % 2**32 + c + (a + b >> 32), 2**32)),
        ),
        ("set.lt.u32.u32 result, a, b", lambda a, b, c: -(a < b)),
        ("testp.finite.f32 p0, a; selp.b32 result, 1, 0, p0", lambda a, b, c: a >> 23 & 255 != 255),
        ("cvt.s32.s8 result, a", lambda a, b, c: signed(a, 8)),
        ("cvt.sat.u8.s32 result, a", lambda a, b, c: min(max(signed(a), 0), 255)),
    ],
)
def test_bits(code, function):
    inputs = [integers(np.uint32, seed) for seed in range(3)]
    np.testing.assert_array_equal(evaluate(code, np.uint32, *inputs), exactly(function, np.uint32, *inputs))


@pytest.mark.parametrize("name", FLOAT_TYPES)
def test_float_arithmetic(name):
    dtype = FLOAT_TYPES[name]
    a, b = floats(dtype, 0), floats(dtype, 1)
    for opcode, function in {"add": np.add, "sub": np.subtract, "mul": np.multiply}.items():
        assert_same_floats(evaluate(f"{opcode}.rn.{name} result, a, b", dtype, a, b), function(a, b))
    for opcode, function in {"min": np.fmin, "max": np.fmax, "max.NaN": np.maximum}.items():
        found = evaluate(f"{opcode}.{name} result, a, b", np.dtype(dtype), a, b).astype(np.float64)
        np.testing.assert_array_equal(found, function(a.astype(np.float64), b.astype(np.float64)))


def test_packed_halves_work_apart():
    a, b = floats(np.float16, 0), floats(np.float16, 1)
    found = evaluate("mul.f16x2 result, a, b", np.uint32, a.view(np.uint32), b.view(np.uint32))
    assert_same_floats(found.view(np.float16), a * b)
    found = evaluate("set.gt.f16x2.f16x2 result, a, b", np.uint32, a.view(np.uint32), b.view(np.uint32))
    np.testing.assert_array_equal(found.view(np.float16), a > b)


def test_fma_rounds_once():
    a = np.float32([1 + 2**-12])
    assert evaluate("fma.rn.f32 result, a, a, b", np.float32, a, -(a * a)) == 2**-24


@pytest.mark.parametrize(("mode", "steps"), [("rn", [0, 0]), ("rz", [0, 0]), ("rp", [1, 0]), ("rm", [0, 1])])
def test_directed_rounding(mode, steps):
    a = np.float32([1, -1])
    found = evaluate(f"add.{mode}.f32 result, a, b", np.float32, a, a * np.float32(2**-30))
    np.testing.assert_array_equal(found, a * (1 + 2**-23 * np.array(steps)))


def test_flush_and_saturate():
    a = np.float32([1e-40, -1e-40, 0.5, 3, np.nan])
    assert_same_floats(
        evaluate("mul.ftz.f32 result, a, 1.0", np.float32, a), np.float32([0, -0.0, 0.5, 3, np.nan])
    )
    assert_same_floats(evaluate("mul.sat.f32 result, a, 1.0", np.float32, a[1:]), np.float32([0, 0.5, 1, 0]))


def test_max_of_three_needs_blackwell():
    inputs = [floats(np.float32, seed)[64:] for seed in range(3)]
    found = evaluate("max.f32 result, a, b, c", np.float32, *inputs, target="sm_100a", gpu="b200")
    np.testing.assert_array_equal(found, np.max(inputs, axis=0))


@pytest.mark.parametrize(
    ("code", "function"),
    [
        ("ex2.approx.f32 result, a", np.exp2),
        ("lg2.approx.f32 result, a", np.log2),
        ("tanh.approx.f32 result, a", np.tanh),
        ("rcp.approx.f32 result, a", np.reciprocal),
        ("rsqrt.approx.f32 result, a", lambda a: 1 / np.sqrt(a)),
        ("sqrt.rn.f32 result, a", np.sqrt),
        ("div.approx.f32 result, a, 3.0", lambda a: a / 3),
        ("div.full.f32 result, 3.0, a", lambda a: 3 / a),
    ],
)
def test_special_functions(code, function):
    a = floats(np.float32, 0)
    expected = function(a.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(evaluate(code, np.float32, a), expected, rtol=2**-22)


@pytest.mark.parametrize(
    ("comparison", "function"),
    [
        ("lt", np.less),
        ("ne", lambda a, b: (a < b) | (a > b)),
        ("neu", np.not_equal),
        ("geu", lambda a, b: ~(a < b)),
    ],
)
def test_comparisons_with_nan(comparison, function):
    a, b = floats(np.float32, 0), floats(np.float32, 1)
    found = evaluate(f"setp.{comparison}.f32 p0, a, b; selp.b32 result, 1, 0, p0", np.uint32, a, b)
    np.testing.assert_array_equal(found, function(a, b))


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_conversions_of_halves(name):
    dtype = FLOAT_TYPES[name]
    a, b = floats(np.float32, 0), floats(np.float32, 1)
    a.view(np.uint32)[512:] &= 0xFFFF9000  # many ties, in both types
    found = evaluate(f"cvt.rn.{name}x2.f32 result, a, b", np.uint32, a, b).view(dtype)
    assert_same_floats(found, np.stack([b, a], axis=1).astype(dtype).ravel())
    assert_same_floats(evaluate(f"cvt.f32.{name} result, a", np.float32, a.astype(dtype)), a.astype(dtype))


@pytest.mark.parametrize(
    ("name", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)]
)
def test_conversions_of_fp8(name, dtype):
    a, b, largest = floats(np.float32, 0), floats(np.float32, 1), float(ml_dtypes.finfo(dtype).max)
    found = evaluate(f"cvt.rn.satfinite.{name}x2.f32 result, a, b", np.uint16, a, b).view(dtype)
    assert_same_floats(found, np.stack([b, a], axis=1).clip(-largest, largest).astype(dtype).ravel())

    codes = np.arange(256, dtype=np.uint8)
    found = evaluate(f"cvt.rn.f16x2.{name}x2 result, a", np.uint32, codes.view(np.uint16))
    assert_same_floats(found.view(np.float16), codes.view(dtype))


def test_tf32_rounds_ties_away_or_to_even():
    a = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 3 * 2**-11, 1 + 2**-12])
    assert evaluate("cvt.rna.tf32.f32 result, a", np.float32, a).tolist() == [
        1 + 2**-10,
        -1 - 2**-10,
        1 + 2**-9,
        1,
    ]
    assert evaluate("cvt.rn.tf32.f32 result, a", np.float32, a).tolist() == [1, -1, 1 + 2**-9, 1]


@pytest.mark.parametrize(
    ("mode", "function"), [("rni", np.rint), ("rzi", np.trunc), ("rmi", np.floor), ("rpi", np.ceil)]
)
def test_floats_to_integers_saturate(mode, function):
    a = floats(np.float32, 0)
    expected = np.nan_to_num(function(a.astype(np.float64))).clip(-(2**31), 2**31 - 1)
    np.testing.assert_array_equal(evaluate(f"cvt.{mode}.s32.f32 result, a", np.int32, a), expected)


@pytest.mark.parametrize("name", ["s32", "u32", "s64"])
def test_integers_to_floats(name):
    a = integers(INTEGER_TYPES[name], 0)
    np.testing.assert_array_equal(
        evaluate(f"cvt.rn.f32.{name} result, a", np.float32, a), a.astype(np.float32)
    )


def test_pairs_of_float32():
    a, b = floats(np.float32, 0), floats(np.float32, 1)
    pairs = a.view(np.uint64), b.view(np.uint64)
    found = evaluate("mul.f32x2 result, a, b", np.uint64, *pairs, target="sm_100a", gpu="b200")
    assert_same_floats(found.view(np.float32), a * b)


def test_each_half_of_a_pair_is_flushed():
    a = np.float32([1e-40, 3, 3, -1e-40, 1e-30, -1e-30]).view(np.uint64)
    b = np.float32([1e30, 1e30, 2, 1e30, 1e-10, 1e-10]).view(np.uint64)
    found = evaluate("mul.ftz.f32x2 result, a, b", np.uint64, a, b, target="sm_100a", gpu="b200")
    assert_same_floats(found.view(np.float32), np.float32([0, np.float32(1e30) * 3, 6, -0.0, 0, -0.0]))
