"""The proof that a refactoring changed no instruction."""

import pytest

from generator import same_code
from generator.compile import compiler
from generator.compile.toolchain import toolchain_for
from tests.generator.tiny import edit, fill, write_templates


@pytest.fixture
def build(tmp_path):
    templates = write_templates(tmp_path / "templates")

    def build(*values):
        compiled = compiler.compile_all(map(fill, values), toolchain_for("12"), tmp_path / "cache", templates)
        return {one.kernel.name: one.cubin for one in compiled}

    build.header = templates / "inner.cuh"
    return build


def test_comments_and_names_change_no_machine_code(build):
    before = build(1)
    edit(
        build.header, "constexpr int kScale = 1000;", "// Why.\nconstexpr int kOther = 1000, kScale = kOther;"
    )
    after = build(1)
    assert after != before and list(same_code.differences(after, before)) == []


def test_one_constant_changes_it(build):
    before = build(1)
    edit(build.header, "1000", "1001")
    (difference,) = same_code.differences(build(1), before)
    assert difference.startswith("fill_1 has changed: ")


def test_kernels_that_come_and_go_are_named(build):
    assert list(same_code.differences(build(2, 3), build(1, 2))) == [
        "fill_1 no longer ships",
        "fill_3 is new",
    ]
