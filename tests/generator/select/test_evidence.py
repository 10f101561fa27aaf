"""Which edits a timing and a failure outlive."""

import pytest

from generator.compile.toolchain import toolchain_for
from generator.select.evidence import Evidence, Today
from tests.generator.tiny import edit, fill, write_templates
from tilewright.runtime.measurements import Key, Measurements, Result

KERNEL, HUNG = fill(7), Result(outcome="hung")
COMMENT, CONSTANT = ("1000;", "1000;  // Why."), ("1000", "1001")


class History:
    """Runs of one kernel, between edits of its header."""

    def __init__(self, folder):
        self.today = Today(toolchain_for("12"), folder / "cache", write_templates(folder / "templates"))
        self.known = Measurements("A GPU", (9, 0))

    def run(self, result, problem="p", in_format_1=False):
        hashes = self.today.sources([KERNEL]) if in_format_1 else self.today.codes([KERNEL])
        self.known.record(Key(problem, KERNEL.name, hashes[KERNEL.name]), result)

    def edit(self, old, new):
        edit(self.today.templates / "inner.cuh", old, new)

    def evidence(self):
        return Evidence(self.known, [KERNEL, fill(8)], self.today)

    def timings(self):
        """Those that count, and how many do not."""
        evidence = self.evidence()
        return [times[KERNEL.name] for times in evidence.microseconds.values()], evidence.stale

    def is_dropped(self):
        return KERNEL.name in self.evidence().failures


@pytest.fixture
def history(tmp_path):
    return History(tmp_path)


def test_a_timing_outlives_a_comment_but_not_an_instruction(history):
    history.run(Result(5, 0))
    history.edit(*COMMENT)
    assert history.timings() == ([5], 0)
    history.edit(*CONSTANT)
    assert history.timings() == ([], 1)
    history.run(Result(6, 0))
    assert history.timings() == ([6], 0)


def test_a_timing_in_format_1_counts_while_its_source_does_and_yields_to_a_newer_one(history):
    history.run(Result(5, 0), in_format_1=True)
    assert history.timings() == ([5], 0) and not history.today.cache.exists()
    history.edit(*COMMENT)
    assert history.timings() == ([], 1)
    history.edit(*reversed(COMMENT))
    history.run(Result(6, 1))
    assert history.timings() == ([6], 0)


@pytest.mark.parametrize("in_format_1", [False, True])
def test_a_failure_stands_until_a_later_run_passes_on_its_problem(history, in_format_1):
    history.run(Result(5, 0))
    history.edit(*CONSTANT)
    history.run(HUNG, in_format_1=in_format_1)
    history.edit("1001", "1000")
    assert history.is_dropped(), "a pass from before it does not mend it"
    history.edit("1000", "1002")
    history.run(Result(5, 0), problem="another")
    assert history.is_dropped()
    history.run(Result(5, 0))
    assert not history.is_dropped()
    history.edit("1002", "1003")
    assert not history.is_dropped()
    history.edit("1003", "1001")
    assert history.is_dropped(), "this is the code that hung"


def test_only_a_variant_with_timings_is_compiled(history):
    history.known.record(Key("p", "fill_8", "0" * 12), HUNG)
    assert list(history.evidence().failures) == ["fill_8"] and not history.today.cache.exists()
    history.known.record(Key("p", "fill_7", "0" * 12), Result(5, 0))
    assert history.timings() == ([], 1)
    assert [folder.name[:6] for folder in history.today.cache.glob("fill*")] == ["fill_7"]


def test_the_timings_of_a_variant_that_no_longer_builds_stop_nothing(history):
    history.run(Result(5, 0))
    history.edit("1000", "a mistake")
    assert history.timings() == ([], 1)
