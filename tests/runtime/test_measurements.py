"""The file of measurements. The samples in data/, whose figures are made up, must stay readable for good."""

import csv
import io
import itertools
import random
import re
from pathlib import Path

import pytest

from generator import MEASUREMENTS
from tilewright import spreadsheets
from tilewright.errors import Error
from tilewright.measure import workload
from tilewright.runtime import measurements
from tilewright.runtime.measurements import Key, Measurements, Result

FORMAT_1, FORMAT_2 = (Path(__file__).parent / f"data/format-{number}.tsv" for number in (1, 2))
PROBLEM = "matmul bfloat16>bfloat16 strict 1x16x4096x4096 a=row16 b=col16 c=row16"
OLD_FIRST = Key(PROBLEM, "first", "source:0123456789ab")
OLD_SECOND = Key(PROBLEM, "second", "source:ba9876543210")
FIRST, SECOND = Key(PROBLEM, "first", "00000000000a"), Key(PROBLEM, "second", "00000000000b")
HUNG = Result(outcome="hung: no answer in 10 s")
MIGRATED = Measurements("Example GPU, 132 SMs", (9, 0), {OLD_FIRST: Result(10, 0.25), OLD_SECOND: HUNG})


def test_format_1_opens_whole_and_is_the_same_once_saved_as_format_2(tmp_path):
    assert measurements.load_file(FORMAT_1) == MIGRATED
    MIGRATED.save(tmp_path)
    assert measurements.load([tmp_path]) == {MIGRATED.gpu: MIGRATED}


def test_new_runs_add_to_format_1_and_lose_none_of_it(tmp_path):
    known = measurements.load_file(FORMAT_1)
    known.record(FIRST, Result(outcome="wrong: 1 of 2 elements"))
    known.record(SECOND, Result(8.5, 0.125))
    known.save(tmp_path)
    assert (tmp_path / "example-gpu-132-sms.tsv").read_bytes() == FORMAT_2.read_bytes()
    assert measurements.load_file(FORMAT_2) == known


def test_a_mended_failure_stays_mended_beside_a_file_from_before(tmp_path):
    for names in ("ab", "ba"):
        for name, sample in zip(names, (FORMAT_1, FORMAT_2), strict=True):
            (tmp_path / f"{name}.tsv").write_bytes(sample.read_bytes())
        assert measurements.load([tmp_path])[MIGRATED.gpu] == measurements.load_file(FORMAT_2)


def test_todays_keys_are_those_of_format_1():
    from tilewright.ops.matmul.samples import MatmulRow

    assert MatmulRow(m=16, n=4096, k=4096).call().lower().problems[0].key == PROBLEM


def test_the_hash_of_a_source_is_that_of_format_1():
    assert measurements.source_of(["b", "a"]) == "source:c8687a08aa5d"


def through_a_spreadsheet(text, **dialect):
    """It pads short lines, and quotes the GPU's name for its comma."""
    saved = io.StringIO()
    csv.writer(saved, **dialect).writerows([*line.split("\t"), *[""] * 7][:7] for line in text.splitlines())
    return saved.getvalue()


def under_the_header(text, change):
    lines = text.splitlines()
    return "\n".join([*lines[:3], *("\t".join(change(line.split("\t"))) for line in lines[3:])])


SAVED = {
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "DOS's end mark": lambda text: text + "\x1a",
    "Excel's Unicode text": lambda text: through_a_spreadsheet(text, delimiter="\t").encode("utf-16"),
    "Windows-1252": lambda text: (text + "# mesuré\n").encode("cp1252"),
    "commas": through_a_spreadsheet,
    "semicolons": lambda text: "sep=;\n" + through_a_spreadsheet(text, delimiter=";"),
    "all quoted": lambda text: through_a_spreadsheet(text, delimiter="\t", quoting=csv.QUOTE_ALL),
    "split at the GPU's comma": lambda text: text.replace(", ", "\t "),
    "spaces": lambda text: text.replace("\t", " \t\xa0").replace("\n", " \n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n\t\t\n"),
    "no trailing zeros": lambda text: text.replace("10.000", "10").replace("0.250", "0.25"),
    "columns reversed": lambda text: under_the_header(text, reversed),
    "a heading in capitals": lambda text: re.sub("(?m)^problem.*", lambda line: line[0].upper(), text),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("sample", [FORMAT_1, FORMAT_2], ids=lambda path: path.stem)
def test_is_read_however_it_was_saved(tmp_path, sample, way):
    content = SAVED[way](sample.read_text())
    (tmp_path / "a.tsv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert measurements.load_file(tmp_path / "a.tsv") == measurements.load_file(sample)


def test_a_comment_outlives_saving(tmp_path):
    (tmp_path / "a.tsv").write_text(FORMAT_2.read_text() + "# at 350 W, in rack 7\n")
    measurements.load_file(tmp_path / "a.tsv").save(tmp_path, "a.tsv")
    assert measurements.load_file(tmp_path / "a.tsv").comments == ["# at 350 W, in rack 7"]


@pytest.mark.parametrize("read", [measurements.load_file, lambda path: workload.read([path])])
def test_a_file_past_the_limit_or_not_of_text_is_refused(tmp_path, read):
    with (tmp_path / "a.tsv").open("wb") as file:
        file.truncate(spreadsheets.MAX_FILE_BYTES + 1)
    with pytest.raises(Error, match="holds at most 64 MiB"):
        read(tmp_path / "a.tsv")
    (tmp_path / "a.tsv").write_bytes(b"PK\x03\x04\0\0")
    with pytest.raises(Error, match="this is not a text file"):
        read(tmp_path / "a.tsv")


def test_damaged_files_are_read_or_refused_and_never_crash(tmp_path):
    chance, refused = random.Random(0), 0
    for _ in range(300):
        content = bytearray(FORMAT_2.read_bytes())
        at = chance.randrange(len(content))
        content[at : at + chance.randint(0, 2)] = bytes([chance.choice(b'",;\t\n\r\xff.#0 ')])
        (tmp_path / "a.tsv").write_bytes(content)
        try:
            assert measurements.load_file(tmp_path / "a.tsv").results
        except Error as error:
            assert re.search(r"a\.tsv:\d+: ", str(error))
            refused += 1
    assert 100 < refused < 290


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
        ("format 1", "format 3", ":1: format 3 needs a newer Tilewright"),
        ("9.0", "nine", ":2: the GPU and its compute capability"),
        ("10.000", "nan", ":5: nan us"),
        ("10.000", "0.000", ":5: 0.000 us"),
        ("10.000", "10,000", ":5: 10,000 us"),
        ("\tok", "\tOK", ":5: outcome is 'OK'"),
        ("\tok", "", ":5: a line needs"),
        ("0123456789ab", "1.2E+11", ":5: source is '1.2E"),
        ("10 s\n", "10 s\n=======\n", ":7: a line needs"),
        ("10 s\n", "10 s\n" + FORMAT_1.read_text(), ":7: a second file begins here"),
    ],
    ids=range(11),
)
def test_damage_is_named_with_its_line(tmp_path, old, new, message):
    (tmp_path / "a.tsv").write_text(FORMAT_1.read_text().replace(old, new))
    with pytest.raises(Error, match=f"a.tsv{message}"):
        measurements.load([tmp_path])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\t00000000000a", "\t10", ":5: code is '10'"),
        ("\t00000000000b\thung", "\tyes\thung", ":8: mended_by is 'yes'"),
        ("0.125\t-", "0.125\t00000000000b", ":7: mended_by is '0"),
        ("\tfirst\t0", "\tfirst.\t0", ":5: variant is 'first.'"),
        ("code\tmedian_us", "median_us\tcode", ":5: code is '-'"),
        ("\toutcome", "\toutcome\tnotes", ":4: .* differs in notes; a note is a line that begins #"),
        ("\t0.125", "\t", ":7: .* and this one has 6"),
        ("format 2", "format 1", ":4: a line needs the tab-separated columns problem, variant, source"),
    ],
)
def test_damage_to_format_2_is_named_with_its_line(tmp_path, old, new, message):
    (tmp_path / "a.tsv").write_text(FORMAT_2.read_text().replace(old, new))
    with pytest.raises(Error, match=f"a.tsv{message}"):
        measurements.load([tmp_path])


def emulated(folder):
    return [gpu for gpu in measurements.load([folder]) if "emulated" in gpu]


def test_no_stored_timing_is_the_emulators():
    assert emulated(MEASUREMENTS) == []


def test_the_emulators_timings_would_be_found_out(tmp_path, emulator):
    from tilewright.runtime.cuda.device import get_device

    measurements.load_gpu([], get_device(0).gpu).save(tmp_path)
    assert len(emulated(tmp_path)) == 1
