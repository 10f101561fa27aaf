"""python -m tilewright check, and the cases behind it."""

import numpy as np
import pytest

from tests.support.cubins import publish_kernels
from tests.support.saboteurs import ROW, HalfOutput, HalfSum, Stray, honest_kernels
from tilewright.__main__ import main
from tilewright.core.samples import Expected
from tilewright.dtypes import BFLOAT16
from tilewright.measure import case as case_module
from tilewright.measure.case import Case, WrongResult, compare
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.library import Library


@pytest.fixture
def ship(tmp_path, monkeypatch):
    def ship(*kernels):
        publish_kernels(tmp_path / "cubins", kernels)
        shipped = Library(tmp_path / "cubins")
        monkeypatch.setattr(library, "shipped", lambda: shipped)

    return ship


def test_passes_a_sound_kernel_and_describes_the_machine(capsys):
    (kernel,) = honest_kernels(1)
    assert main(["check", "--only", kernel.name]) == 0
    printed = capsys.readouterr().out
    assert "chain" not in printed
    assert get_device(0).name in printed and "driver: CUDA" in printed and f"{kernel.name} " in printed
    assert "passed and 0 failed" in printed


def test_fails_on_each_wrong_kernel(ship, capsys, hopper):
    ship(HalfOutput.make(), HalfSum.make())
    assert main(["check", "--only", "half"]) == 1
    *_, half_output, half_sum, total = capsys.readouterr().out.splitlines()
    assert "matmul_halfoutput FAILED: left" in half_output and "bfloat16 (" in half_output
    assert "elements are wrong" in half_sum
    assert total.startswith("0 of 2 kernels passed and 2 failed")


def test_a_fault_is_reported_and_ends_the_check(ship, capsys, emulator):
    ship(Stray.make())
    assert main(["check", "--only", "stray"]) == 1
    printed = capsys.readouterr().out
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in printed and "a fault ends" in printed


def test_checking_nothing_is_an_error(capsys):
    assert main(["check", "--only", "no such"]) == 1
    assert "has 'no such' in its name" in capsys.readouterr().err


def overwrite(case, byte, value, count=2):
    with case.device.current():
        driver.call("cuMemsetD8_v2", case.out.tensor._address + byte, value, count)


@pytest.mark.parametrize("byte", [-2, 2 * 64 * 64])
def test_a_write_beside_the_result_is_found(byte):
    case = Case(ROW.call(), get_device(0), "normal")
    case.attempt(None)
    overwrite(case, byte, 0)
    with pytest.raises(WrongResult, match=f"outside its result, at byte {byte}"):
        case.judge()


def test_a_write_between_its_rows_is_found():
    call = ROW.call()
    padded = call.lower().results[0]._replace(strides=(64 * 72, 72, 1))
    case = Case(call._replace(out=padded), get_device(0), "normal")
    case.attempt(None)
    overwrite(case, 2 * 64, 0)
    with pytest.raises(WrongResult, match="outside its result, at byte 128"):
        case.judge()


def test_windows_of_a_large_result_see_a_wrong_block_a_hole_and_a_nan(monkeypatch):
    monkeypatch.setattr(case_module, "WHOLE_REFERENCE_FLOPS", 0)
    monkeypatch.setattr(case_module, "WINDOW_SIDE", 16)
    case = Case(MatmulRow(m=256, n=256, k=16).call(), get_device(0), "normal")
    spoilers = {
        "are wrong": [(2 * 256 * 100, 0, 2 * 256 * 17)],
        "left 1 of": [(2 * 3001, 0xFF)],
        "1 of 65536 elements are NaN": [(2 * 3001, 0xFF), (2 * 3001 + 1, 0x7F, 1)],
    }
    for message, writes in spoilers.items():
        case.attempt(None)
        for write in writes:
            overwrite(case, *write)
        with pytest.raises(WrongResult, match=message):
            case.judge()


@pytest.mark.parametrize(("got", "tolerance", "right"), [(256, 0, True), (258, 0, False), (258, 1, True)])
def test_a_value_may_be_off_by_its_tolerance_and_one_rounding(got, tolerance, right):
    arguments = np.array([1.0, got]), Expected(np.array([1.0, 256.5]), tolerance), BFLOAT16
    if right:
        assert compare(*arguments) == abs(got - 256.5) / 256.5
    else:
        with pytest.raises(WrongResult, match=r"at \(1,\) it gave 258"):
            compare(*arguments)
