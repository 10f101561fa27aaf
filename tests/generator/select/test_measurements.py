"""The file of measurements. data/format-1.tsv, whose figures are made up, must stay readable for good."""

import itertools
from pathlib import Path

import pytest

from generator import BuildError
from generator.select import measurements
from generator.select.measurements import Key, Measurements, Result

SAMPLE = Path(__file__).parent / "data/format-1.tsv"
PROBLEM = "matmul bfloat16>bfloat16 strict 1x16x4096x4096 a=row16 b=col16 c=row16"
FIRST, SECOND = Key(PROBLEM, "first", "0123456789ab"), Key(PROBLEM, "second", "ba9876543210")
RESULTS = {SECOND: Result(outcome="hung: no answer in 10 s"), FIRST: Result(10, 0.25)}
EXAMPLE = Measurements("Example GPU, 132 SMs", (9, 0), RESULTS)


def test_format_1_is_read_and_written(tmp_path):
    assert measurements.load_file(SAMPLE) == EXAMPLE
    EXAMPLE.save(tmp_path)
    assert (tmp_path / "example-gpu-132-sms.tsv").read_bytes() == SAMPLE.read_bytes()


def test_todays_keys_are_those_of_format_1():
    from tilewright.ops.matmul.samples import MatmulRow

    assert MatmulRow(m=16, n=4096, k=4096).call().lower().problems[0].key == PROBLEM


def test_the_hash_of_a_source_is_that_of_format_1():
    assert measurements.source_of(["b", "a"]) == "c8687a08aa5d"


def test_a_file_that_went_through_windows_or_gained_a_comment_is_the_same(tmp_path):
    (tmp_path / "a.tsv").write_text(SAMPLE.read_text() + "\n# a note\n", "utf-8-sig", newline="\r\n")
    assert measurements.load([tmp_path]) == {EXAMPLE.gpu: EXAMPLE}


def test_files_merge_alike_in_any_order(tmp_path):
    machines = [
        {FIRST: Result(10, 2), SECOND: Result(5, 0)},
        {FIRST: Result(11, 0.5)},
        {SECOND: Result(outcome="wrong: 1 of 2 elements")},
    ]
    for order in itertools.permutations(machines):
        folders = [tmp_path / str(index) for index in range(len(order))]
        for folder, results in zip(folders, order, strict=True):
            Measurements("One", (9, 0), results).save(folder)
        Measurements("Other", (9, 0), {FIRST: Result(1, 0)}).save(folders[0])
        merged = measurements.load(folders)
        assert merged["One"].results == {FIRST: Result(11, 0.5), SECOND: machines[2][SECOND]}
        assert merged["Other"].results == {FIRST: Result(1, 0)}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("# tilewright", "tilewright", ":1: this is not a file of measurements"),
        ("format 1", "format 2", ":1: format 2 needs a newer Tilewright"),
        ("9.0", "nine", ":2: the GPU and its compute capability"),
        ("10.000", "nan", ":5: nan us"),
        ("10.000", "0.000", ":5: 0.000 us"),
        ("10.000", "10,000", ":5: 10,000 us"),
        ("\tok", "\tOK", ":5: outcome is 'OK'"),
        ("\tok", "", ":5: a line needs"),
        ("0123456789ab", "1.2E+11", ":5: source is '1.2E"),
        ("10 s\n", "10 s\n=======\n", ":7: a line needs"),
        ("10 s\n", "10 s\n" + SAMPLE.read_text(), ":7: a second file begins here"),
    ],
    ids=range(11),
)
def test_damage_is_named_with_its_line(tmp_path, old, new, message):
    (tmp_path / "a.tsv").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(BuildError, match=f"a.tsv{message}"):
        measurements.load([tmp_path])


def emulated(folder):
    return [gpu for gpu in measurements.load([folder]) if "emulated" in gpu]


def test_no_stored_timing_is_the_emulators():
    assert emulated(measurements.DEFAULT) == []


def test_the_emulators_timings_would_be_found_out(tmp_path, emulator):
    from tilewright.runtime.cuda.device import get_device

    measurements.load_gpu([], get_device(0).gpu).save(tmp_path)
    assert len(emulated(tmp_path)) == 1
