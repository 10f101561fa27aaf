"""A kernel that compiles in a moment, with templates that a test may edit."""

from dataclasses import dataclass

from tilewright.core.kernel import Kernel
from tilewright.hardware import arch_named

FILES = {
    "fill.cu.j2": """\
#include "outer.cuh"
extern "C" __global__ void __launch_bounds__(32, 1) {{ kernel.name }}(int* out) {
  *out = kScale * {{ kernel.value }};
}
""",
    "outer.cuh": '#pragma once\n#include "inner.cuh"\n',
    "inner.cuh": "#pragma once\nconstexpr int kScale = 1000;\n",
    "unused.cuh": "",
}


@dataclass(frozen=True)
class Fill(Kernel):
    op = "fill"
    template = "fill.cu.j2"
    threads = 32
    refusals = cost = launches = None

    value: int
    shared_bytes: int = 0

    @property
    def name(self):
        return f"fill_{self.value}"


def fill(value, **choices):
    return Fill(arch_named("sm_90a"), value, **choices)


def write_templates(folder):
    folder.mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
