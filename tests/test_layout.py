"""The shape of the source, beyond the contracts in .importlinter."""

import graphlib
import re
from abc import ABC
from collections import Counter
from typing import Generic

import grimp
import pytest

from tests.support.paths import ROOT
from tilewright import registry
from tilewright.hardware import ARCHS

TEMPLATES = ROOT / "templates"


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]


def includes_of(path):
    return re.findall(r'#include "(.*)', path.read_text())


def test_no_module_imports_itself_in_a_circle():
    """The contracts compare siblings only, so they miss a circle through a package's __init__.py."""
    graph = grimp.build_graph("tilewright", "generator", "benchmarks", "gpu_check", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "tilewright.core.kernel" in list(graphlib.TopologicalSorter(imports).static_order())


@pytest.mark.parametrize("top", ["pkg", "generator", "templates"])
def test_no_folder_has_more_than_24_files(top):
    counts = Counter(path.parent for path in files_in(ROOT / top))
    assert counts and {folder: count for folder, count in counts.items() if count > 24} == {}


def test_no_kernel_class_has_two_bases():
    groups = (space.valid_groups(arch) for space in registry.spaces().values() for arch in ARCHS.values())
    kernels = {type(one) for some in groups for group in some for one in (*group, *group[0].auxiliaries)}
    ancestors = {base for kernel in kernels for base in kernel.__mro__ if hasattr(base, "refusals")}
    bases = {kernel.__name__: set(kernel.__bases__) - {ABC, Generic} for kernel in ancestors}
    assert bases["Gemm"] and {name: some for name, some in bases.items() if len(some) > 1} == {}


def test_grep_finds_every_include():
    included = {name.removesuffix('"') for path in files_in(TEMPLATES) for name in includes_of(path)}
    headers = {str(path.relative_to(TEMPLATES)) for path in TEMPLATES.rglob("*.cuh")}
    assert included == headers - {"include/aliases.cuh"}


def test_templates_include_only_downwards():
    layers = {"include": 0, "mma": 1, "gemm": 2}
    for path in files_in(TEMPLATES):
        own = path.relative_to(TEMPLATES).parts[0]
        for other in {name.split("/")[0] for name in includes_of(path)} - {own}:
            assert layers.get(other, 3) < layers.get(own, 3), f"{path} includes from {other}/"
