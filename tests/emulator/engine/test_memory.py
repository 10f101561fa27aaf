"""Bounds, alignment and poison, atomics, and the counters of traffic."""

import numpy as np
import pytest

from tests.emulator.engine.kernels import SHARED_BYTES, assert_right, execute, fault_of

LANES = np.arange(32, dtype=np.uint32)
POISON = np.full(32, 0xFFFFFFFF)


@pytest.mark.parametrize(
    ("access", "right", "wrong", "error", "cause"),
    [
        ("ld.global.u32 r0, [out + {}]", 124, 128, "ILLEGAL_ADDRESS", "no live allocation|past the end"),
        ("st.global.u8 [out + {}], r0", 0, -1, "ILLEGAL_ADDRESS", "no live allocation"),
        ("ld.global.v2.u32 {{r0, r1}}, [out + {}]", 8, 4, "MISALIGNED_ADDRESS", "not aligned to 8"),
        ("atom.global.add.u32 r0, [out + {}], 1", 4, 2, "MISALIGNED_ADDRESS", "not aligned to 4"),
        (
            "ld.shared.u32 r0, [tile + {}]",
            SHARED_BYTES - 4,
            SHARED_BYTES,
            "ILLEGAL_ADDRESS",
            "outside the block",
        ),
        ("ld.shared.u32 r0, [tile + {}]", 0, -4, "ILLEGAL_ADDRESS", "outside the block"),
        ("st.shared.v2.u64 [tile + {}], {{d0, d1}}", 16, 8, "MISALIGNED_ADDRESS", "not aligned to 16"),
        ("ld.param.u64 d0, [out_ + {}]", 8, 16, "ILLEGAL_ADDRESS", "bytes of parameters"),
        (".local .b32 own[2]; ld.local.u32 r0, [own + {}]", 4, 8, "ILLEGAL_ADDRESS", "bytes of local memory"),
        (
            "mapa.shared::cluster.u32 r0, tile, {}; ld.shared::cluster.u32 r0, [r0]",
            0,
            1,
            "ILLEGAL_ADDRESS",
            "no block of rank 1",
        ),
    ],
)
def test_bounds_and_alignment(access, right, wrong, error, cause):
    execute(access.format(right) + ";")
    fault = fault_of(access.format(wrong) + ";")
    assert fault.error == f"CUDA_ERROR_{error}"
    assert any(part in fault.cause for part in cause.split("|")), fault.cause


def test_a_vector_cannot_straddle_the_end_of_an_allocation():
    fault = fault_of("ld.global.v2.u32 {r0, r1}, [data + 8];", np.zeros(3, np.uint32))
    assert "8 bytes at offset 8 run past the end of an allocation of 12 bytes" in fault.cause


@pytest.mark.parametrize(
    "code", ["", "ld.shared.u32 r0, [slot];", ".local .b32 own; ld.local.u32 r0, [own];"]
)
def test_what_nothing_wrote_is_poison(code):
    assert_right(f"{code} st.global.u32 [mine], r0;", POISON)


def test_a_block_does_not_inherit_the_last_ones_shared_memory():
    body = "ld.shared.u32 r0, [slot]; red.global.and.b32 [mine], r0; st.shared.u32 [slot], 0;"
    assert_right(body, POISON, out=POISON.astype(np.uint32), grid=2)


def test_generic_addresses_reach_every_space():
    body = """
        .local .b32 own;
        cvta.local.u64 d0, own;
        cvt.u64.u32 d1, slot;
        cvta.shared.u64 d1, d1;
        st.u32 [d0], lane;
        ld.local.u32 r0, [own];
        st.u32 [d1], r0;
        ld.shared.u32 r0, [slot];
        isspacep.shared p0, d1;
        isspacep.global p1, d1;
        @p1 trap;
        @p0 st.u32 [mine], r0;
    """
    assert_right(body, LANES)


@pytest.mark.parametrize(("name", "expected"), [("s8", 2**32 - 2), ("u8", 254), ("s16", 254)])
def test_narrow_loads_extend(name, expected):
    assert_right(
        f"ld.global.{name} r0, [data]; st.global.u32 [mine], r0;", np.full(32, expected), np.uint8([254, 0])
    )


@pytest.mark.parametrize(
    ("atomic", "expected"),
    [
        ("add.u32 r0, [out], thread", 2016),
        ("max.s32 r0, [out], thread", 63),
        ("inc.u32 r0, [out], 9", 64 % 10),
        ("or.b32 r0, [out], lane", 31),
        ("cas.b32 r0, [out], 0, 5", 5),
        ("cas.b32 r0, [out], 1, 5", 0),
        ("add.f32 r0, [out], 0.5", np.float32(32).view(np.uint32)),
    ],
)
def test_atomics(atomic, expected):
    assert_right(f"atom.global.{atomic};", [expected], out=np.zeros(1, np.uint32), block=64)


@pytest.mark.parametrize(
    ("load", "stride", "conflicts"),
    [
        ("ld.shared.u32 r1", 4, 0),
        ("ld.shared.u32 r1", 0, 0),
        ("ld.shared.u16 r1", 2, 0),
        ("ld.shared.u32 r1", 8, 1),
        ("ld.shared.u32 r1", 128, 31),
        ("ld.shared.u32 r1", 132, 0),
        ("ld.shared.u64 d1", 8, 0),
        ("ld.shared.v2.u64 {d0, d1}", 16, 0),
        ("ld.shared.v2.u64 {d0, d1}", 32, 4),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {r1, r2}", 128, 14),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {r1, r2}", 144, 0),
    ],
)
def test_bank_conflicts(load, stride, conflicts):
    _, launch = execute(f"mad.lo.u32 r0, lane, {stride}, tile; {load}, [r0];")
    assert launch.bank_conflicts == conflicts


def test_global_traffic_is_counted_by_block():
    body = """
        mov.u32 r0, %ctaid.x;
        setp.eq.u32 p0, r0, 1;
        ld.global.u32 r1, [data];
        @p0 ld.global.u64 d0, [data];
        @p0 st.global.u16 [mine], r1;
    """
    _, launch = execute(body, grid=3)
    assert launch.global_bytes_read_by_block == [128, 384, 128]
    assert (launch.global_bytes_read, launch.global_bytes_written) == (640, 64)
