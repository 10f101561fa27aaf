"""Real sources that fall into each of the compiler's traps, beside their clean twins."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from generator import BuildError
from generator.compile import compiler, gates, sass, seals
from generator.compile.compiled import SASS
from generator.compile.render import Source
from generator.compile.toolchain import toolchain_for
from tilewright.hardware import Arch, arch_named

TRAPS = Path(__file__).with_name("traps.cu").read_text()
TCGEN05_TRAPS = Path(__file__).with_name("tcgen05_traps.cu").read_text()
TMA_LOAD = """
extern "C" __global__ void __launch_bounds__(128, 1) kernel(const void* map, unsigned box, unsigned barrier) {
  asm volatile("cp.async.bulk.tensor.1d.shared::SPACE.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {0}], [%2];"
               :: "r"(box), "l"(map), "r"(barrier));
}
"""


@pytest.fixture(params=["13", "12"])
def build(request, tmp_path):
    def build(text, arch=None, threads=384):
        kernel = SimpleNamespace(name="kernel", arch=arch or arch_named("sm_90a"), threads=threads)
        return compiler.compile_source(kernel, Source(text, {}), toolchain_for(request.param), tmp_path)

    return build


def test_the_clean_twin_passes(build):
    assert sass.main_loop(build(TRAPS).code).mma == 1


@pytest.mark.parametrize(
    ("macro", "complaint"),
    [
        ("INDEXED_ARRAY", "256 bytes of stack frame"),
        ("TOO_MANY_VALUES", "bytes of spill stores"),
        ("LAUNCH_BOUNDS", r"C75\d\d.*setmaxnreg"),
        ("LAUNCH_BOUNDS __launch_bounds__(384)", "needs __launch_bounds__"),
        ("GROWN_REGISTERS 248", "asks for 520 registers over 3 warpgroups, which have 504"),
        ("NO_FENCE", r"C75\d\d.*warpgroup.arrive is injected"),
        ("USED_IN_FLIGHT", r"C75\d\d"),
        ("NO_LAST_WAIT", r"C75\d\d.*warpgroup.wait is injected"),
        ("READ_BEFORE_WAIT", r"C75\d\d.*serialized"),
    ],
)
def test_a_trap_fails_the_build_every_time(build, macro, complaint):
    for _ in range(2):
        with pytest.raises(BuildError, match=f"(?s)^kernel: fails its gates.*{complaint}"):
            build(f"#define {macro}\n{TRAPS}")


def test_an_accumulator_read_early_is_found_where_ptxas_says_nothing(build):
    compiled = build(TRAPS)
    (compiled.folder / SASS).write_text(compiled.disassembly.replace("LE gsb0, 0x0", "LE gsb0, 0x1"))
    seals.seal(compiled.folder / SASS)
    (complaint,) = gates.failures(compiled)
    assert "touches an accumulator before its wgmma is awaited" in complaint


def test_the_traps_of_tcgen05(build):
    blackwell = arch_named("sm_100f")
    build(TCGEN05_TRAPS, blackwell, 128)
    for macro, complaint in (("NOT_ELECTED", "a loop over lanes"), ("NEVER_FREED", "never frees")):
        with pytest.raises(BuildError, match=complaint):
            build(f"#define {macro}\n{TCGEN05_TRAPS}", blackwell, 128)


def test_an_instruction_that_becomes_a_system_call(build):
    rtx_blackwell = Arch("sm_120f", (12, 0), "sync", 0)
    build(TMA_LOAD.replace("SPACE", "cta"), rtx_blackwell, 128)
    with pytest.raises(BuildError, match="__cuda_syscall"):
        build(TMA_LOAD.replace("SPACE", "cluster"), rtx_blackwell, 128)


@pytest.mark.parametrize(
    ("threads", "registers", "shrunk", "grown", "fits"),
    [
        (384, 168, [40], 232, True),
        (384, 168, [40], 240, False),
        (512, 128, [32, 32], 160, True),
        (512, 128, [40], 160, False),
        (512, 128, [40, 104], 184, True),
        (512, 128, [48, 104], 184, False),
    ],
)
def test_the_register_budget(threads, registers, shrunk, grown, fits):
    ptx = "".join(f"setmaxnreg.dec.sync.aligned.u32 {size};" for size in shrunk)
    ptx += f"setmaxnreg.inc.sync.aligned.u32 {grown};"
    assert (list(gates.register_budget(ptx, threads, registers)) == []) == fits


def listing(text):
    lines = (line.strip() for line in text.split(";"))
    return sass.parse("\n".join(line if line.endswith(":") else f"/*0000*/ {line} ;" for line in lines))


FIRST, SECOND = (
    "HGMMA.64x16x16.F32 R24, gdesc[UR4], R24, gsb0",
    "HGMMA.64x16x16.F32 R32, gdesc[UR4], R32, gsb0",
)
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x"


@pytest.mark.parametrize(
    ("text", "is_early"),
    [
        (f"{FIRST}; MOV R0, R31", True),
        (f"{FIRST}; MOV R23, R32", False),
        (f"{FIRST}; {WAIT}0; MOV R0, R31", False),
        (f"{FIRST}; {SECOND}; {WAIT}1; MOV R0, R24", False),
        (f"{FIRST}; {SECOND}; {WAIT}1; MOV R0, R32", True),
        (f"{FIRST}; @P0 BRA `(.L_1); {WAIT}0; .L_1:; MOV R0, R24", True),
        (f".L_1:; MOV R0, R24; {FIRST}; @P0 BRA `(.L_1); {WAIT}0", True),
        (f"{FIRST}; EXIT; MOV R0, R24", False),
    ],
)
def test_accumulators_are_followed_along_every_path(text, is_early):
    assert bool(list(gates.accumulators_in_flight(listing(text)))) == is_early
