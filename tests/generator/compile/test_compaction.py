"""The PTX that a cubin carries is rewritten to zip better, and the machine code stays as it was."""

import re
import zlib

import pytest

from generator.compile import compaction, compiler, elf
from generator.compile.compaction import compact
from generator.compile.toolchain import CUBIN, toolchain_for
from tests.generator.tiny import Fill, fill, write_templates
from tilewright.runtime import library


def test_a_dead_temporary_gives_its_name_to_the_next_and_every_line_stays():
    ptx = """.reg .b32 \t%r<90>;
        // begin inline asm
        mov.u32 \t%r71, %tid.x;
        add.s32 \t%r72, %r71, 1;
        add.s32 \t%r83, %r72, 1;  // again
        st.shared.u32 \t[%r83], %r72;"""
    assert compact(ptx).split("\n") == [
        ".reg .b32 %r<90>;",
        "",
        "mov.u32 %r0,%tid.x;",
        "add.s32 %r1,%r0,1;",
        "add.s32 %r0,%r1,1;",
        "st.shared.u32 [%r0],%r1;",
    ]


@pytest.mark.parametrize(
    "use",
    [
        "mov.u32 %r7, 1; $L__BB0_1: st.shared.u32 [0], %r7;",
        "mov.u32 %r7, 1; { retry: st.shared.u32 [0], %r7; bra retry; }",
        "st.shared.u32 [0], %r7;",
        "add.u32 %r7, %r7, 1;",
        "{ .reg .pred p; @p ld.shared.u32 %r7, [0]; }",
        "mov.u32 %r7, 1; wgmma.mma_async.sync {a}, {%r7}, b;",
        "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r7}, [a];",
    ],
)
def test_a_register_that_may_be_live_elsewhere_shares_its_name_with_none(use):
    before, middle, after = compact(f"mov.u32 %r5, 0;\n{use}\nmov.u32 %r9, 0;").split("\n")
    assert before == after == "mov.u32 %r0,0;"
    assert set(re.findall(r"%r\d+", middle)) == {"%r1"}


@pytest.mark.parametrize("declaration", [".reg .b32 a, %r8;", "} .func other() { .reg .b32 %r<9>;"])
def test_ptx_that_declares_a_name_twice_is_left_alone(declaration):
    ptx = f".reg .b32 %r<90>; mov.u32 %r71, 0; {declaration} mov.u32 %r8, 0;"
    assert compact(ptx) == ptx


@pytest.mark.parametrize("name", ["fill", "debug_fill"])
def test_the_first_cubin_ships_if_the_machine_code_would_change(tmp_path, monkeypatch, name):
    monkeypatch.setattr(Fill, "name", name)
    monkeypatch.setattr(compaction, "compact", lambda ptx: ptx.replace("7000", "7001"))
    templates = write_templates(tmp_path / "templates")
    (compiled,) = compiler.compile_all([fill(7)], toolchain_for("12"), tmp_path / "cache", templates)
    assert compiled.cubin.read_bytes() == (compiled.folder / CUBIN).read_bytes()


def test_shipped_cubins_have_the_same_machine_code_in_fewer_bytes():
    shipped = library.shipped()
    variants = [variant for arch in shipped.archs for variant in shipped.variants(arch).values()][::163]
    zipped = []
    for compiled in compiler.compile_all([variant.kernel for variant in variants], toolchain_for("13")):
        first = (compiled.folder / CUBIN).read_bytes()
        image = shipped.variants(compiled.kernel.arch)[compiled.kernel.name].read()
        sections = elf.without_debug_sections(image)
        assert f".text.{compiled.kernel.name}" in sections and sections == elf.without_debug_sections(first)
        zipped.append((len(zlib.compress(first)), len(zlib.compress(image))))
    before, after = map(sum, zip(*zipped, strict=True))
    assert after < 0.85 * before
