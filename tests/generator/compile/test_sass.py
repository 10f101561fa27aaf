from generator.compile import sass
from tests.support.paths import BUILD

# A tile loop around a peeled step and a main loop, whose wait retries out of line.
LISTING = """
.L_x_0:
  /*0000*/       HGMMA.64x8x16.F32 R24, gdesc[UR4], RZ, !UPT ;
  /*0010*/       HGMMA.64x8x16.F32 R24, gdesc[UR4], R24, gsb0 ;
.L_x_1:
  /*0020*/       SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR10], R4 ;
  /*0030*/  @!P0 BRA `(.L_x_3) ;
.L_x_2:
  /*0040*/       HGMMA.64x8x16.F32 R24, gdesc[UR4], R24 ;
  /*0050*/       NOP ;
  /*0060*/       HGMMA.64x8x16.F32 R24, gdesc[UR4], R24, gsb0 ;
  /*0070*/       BRA.U UP0, `(.L_x_1) ;
  /*0080*/   @P1 BRA `(.L_x_0) ;
  /*0090*/       EXIT ;
.L_x_3:
  /*00a0*/       SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR10], R4 ;
  /*00b0*/  @!P0 BRA `(.L_x_3) ;
  /*00c0*/       BRA `(.L_x_2) ;
"""


def test_control_flow():
    code = sass.parse(LISTING)
    expected = {0: [1], 3: [10, 4], 7: [2, 8], 9: [], 12: [4]}
    assert {index: list(sass.successors(code, index)) for index in expected} == expected


def test_the_main_loop_is_the_innermost_and_leaves_out_retries():
    assert sass.main_loop(sass.parse(LISTING)) == (2, 4)


def test_a_retry_path_is_no_loop_even_without_an_exit_before_it():
    assert sass.main_loop(sass.parse(LISTING.replace("EXIT", "BRA `(.L_x_0)"))) == (2, 4)


def test_code_without_mma_has_no_main_loop():
    assert sass.main_loop(sass.parse(LISTING.replace("HGMMA", "FFMA"))) is None


def test_cutlass_main_loop_has_the_48_lines_that_its_disassembly_shows():
    code = sass.parse(sass.disassemble(BUILD / "peers/cutlass_matmul.cubin"))
    assert sass.main_loop(code) == (4, 44)
