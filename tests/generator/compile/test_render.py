import pytest

from generator import BuildError
from generator.compile.render import render
from tests.generator.tiny import edit, fill, write_templates
from tilewright import registry
from tilewright.runtime import library


@pytest.fixture
def templates(tmp_path):
    return write_templates(tmp_path / "templates")


def test_a_source_carries_all_that_it_includes(templates):
    source = render(fill(7), templates)
    assert "fill_7(int* out)" in source.text and "kScale * 7;" in source.text
    assert set(source.headers) == {"outer.cuh", "inner.cuh"}


def test_the_digest_follows_what_is_compiled_and_nothing_else(templates):
    before = render(fill(7), templates).digest
    (templates / "unused.cuh").write_text("int unused;")
    assert render(fill(7), templates).digest == before != render(fill(8), templates).digest
    edit(templates / "inner.cuh", "1000", "2000")
    assert render(fill(7), templates).digest != before


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("kernel.value", "kernel.valeu", "valeu"),
        ("outer.cuh", "missing.cuh", "missing.cuh"),
        ("{{ kernel.value }}", "{% if %}", "Expected an expression"),
    ],
)
def test_a_mistake_in_a_template_is_named(templates, old, new, complaint):
    edit(templates / "fill.cu.j2", old, new)
    with pytest.raises(BuildError, match=f"fill.cu.j2 does not render for fill_7: .*{complaint}"):
        render(fill(7), templates)


def test_a_variant_that_breaks_a_rule_is_not_rendered(templates):
    with pytest.raises(BuildError, match="fill_7 cannot be built: needs 1048576 B of shared memory"):
        render(fill(7, shared_bytes=1 << 20), templates)


def test_a_kernel_read_from_the_manifest_renders_the_source_of_the_one_that_was_chosen():
    shipped = library.shipped()
    for arch in shipped.archs:
        groups = (group for space in registry.spaces().values() for group in space.valid_groups(arch))
        chosen = {
            one.name: one for group in groups for kernel in group for one in (kernel, *kernel.auxiliaries)
        }
        for name, variant in shipped.variants(arch).items():
            assert render(variant.kernel) == render(chosen[name]), name
