"""The proof that a refactoring changed no instruction."""

import pytest

from generator import same_code
from generator.compile import compiler
from generator.compile.toolchain import toolchain_for
from tests.generator.tiny import edit, fill, write_templates


@pytest.fixture(params=["13", "12"])
def build(tmp_path, request):
    templates, tools = write_templates(tmp_path / "templates"), toolchain_for(request.param)

    def build(*values):
        compiled = compiler.compile_all(map(fill, values), tools, tmp_path / "cache", templates)
        return {one.kernel.name: one.cubin for one in compiled}

    build.header, build.template = templates / "inner.cuh", templates / "fill.cu.j2"
    return build


def test_comments_and_names_change_no_machine_code(build):
    before = build(1)
    edit(build.header, "constexpr int kScale", "// Why.\nconstexpr int kFactor")
    edit(build.template, "kScale", "kFactor")
    after = build(1)
    assert after != before and list(same_code.differences(after, before)) == []


def test_one_constant_changes_it(build):
    before = build(1)
    edit(build.header, "1000", "1001")
    (difference,) = same_code.differences(build(1), before)
    assert difference.startswith("fill_1 has changed: ")


def test_a_value_in_a_table_in_global_memory_changes_it(build):
    edit(build.header, "1000;", "1000;\n__device__ int table[2] = {11, 22};")
    edit(build.template, "kScale *", "table[*out] * kScale *")
    before = build(1)
    edit(build.header, "22", "23")
    assert len(list(same_code.differences(build(1), before))) == 1


def test_kernels_that_come_and_go_are_named(build):
    assert list(same_code.differences(build(2, 3), build(1, 2))) == [
        "fill_1 no longer ships",
        "fill_3 is new",
    ]
