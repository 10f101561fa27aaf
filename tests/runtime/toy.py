"""Small ops on float32 vectors, made as any op is. All launch one kernel: z = x + factor * y.

`python -m tests.runtime.toy FOLDER ARCH` builds it, for an environment that lacks the generator's packages.
"""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from tilewright.core.arguments import Address, Arguments, Int64
from tilewright.core.kernel import Cost, Kernel, Launch
from tilewright.core.layout import Layout
from tilewright.core.lowering import Lowering, Operand, Result
from tilewright.core.samples import Expected, Samples, load
from tilewright.dtypes import FLOAT32
from tilewright.errors import ShapeError
from tilewright.hardware import ARCHS
from tilewright.runtime.library import Library
from tilewright.runtime.op import Op

TEMPLATE = """\
{% import "include/declare.j2" as declare %}
#include "include/prelude.cuh"
using namespace tw;

{{ declare.arguments(kernel.arguments) }}

extern "C" __global__ void __launch_bounds__({{ kernel.threads }}, 1) {{ kernel.name }}(const Args args) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const auto at = [i](uint8_t* base, int64_t stride) { return reinterpret_cast<float*>(base) + i * stride; };
  if (i >= args.size) return;
  *at(args.z, args.z_stride) = *at(args.x, args.x_stride) + args.factor * *at(args.y, args.y_stride);
}
"""


@dataclass(frozen=True)
class AxpyArguments(Arguments):
    size: int
    factor: float
    x: Address
    y: Address
    z: Address
    x_stride: Int64
    y_stride: Int64
    z_stride: Int64


@dataclass(frozen=True)
class Steps:
    """Each is (z, x, factor, y). None stands for a vector in the kernel's workspace."""

    steps: tuple[tuple[Operand | None, Operand | None, float, Operand], ...]
    op = key = "blend"
    flops = nbytes = 0


@dataclass(frozen=True)
class Axpy(Kernel):
    op = "blend"
    template = "axpy.cu.j2"
    arguments = AxpyArguments
    name = "axpy"
    threads = 64
    shared_bytes = 0
    pdl = False

    def refusals(self, problem):
        return iter(())

    def cost(self, problem, gpu):
        return Cost(1e-6, 1, "nothing")

    def launches(self, problem, gpu, workspace):
        (size,) = problem.steps[0][3].layout.shape
        if any(None in step for step in problem.steps):
            workspace.reserve(1)
            partial = workspace.reserve(4 * size), 1

        def axpy(z, x, factor, y):
            places = ((Address(one.slot), one.layout.strides[0]) if one else partial for one in (x, y, z))
            addresses, strides = zip(*places, strict=True)
            return Launch(self, AxpyArguments(size, factor, *addresses, *strides), -(-size // self.threads))

        return [axpy(*step) for step in problem.steps]


def blend(a, b, *, out=None, config=None, stream=None):
    """2 a + 3 b, in two launches and a workspace. It has no rule for its result."""
    return BLEND.run((a, b), (config,), out, stream)


def _lower_blend(a, b, out):
    result = out.holding(a.layout.dtype, a.layout.shape)
    return Lowering(result.layout, [Steps(((None, a, 3.0, b), (result, None, 1.0, a)))], elementwise=True)


def accumulate(total, x, twin=None, *, factor: float = 1.0, config=None, stream=None):
    """Adds factor * x to total, and to twin too. It has no result."""
    return ACCUMULATE.run((total, x, twin), (factor, config), None, stream)


def _lower_accumulate(total, x, twin, out, *, factor):
    _check(total, x, twin)
    return [Steps(tuple((one, one, factor, x) for one in (total, twin) if one))]


def butterfly(a, b, total=None, *, out=None, config=None, stream=None):
    """Gives a + b and a - b, and adds a to total."""
    return BUTTERFLY.run((a, b, total), (config,), out, stream)


def _butterfly_results(a):
    return [Result(a.layout.dtype, a.layout.shape)] * 2


def _lower_butterfly(a, b, total, out):
    _check(a, b, total)
    plus, minus = out.results
    return [Steps(((plus, a, 1.0, b), (minus, a, -1.0, b), *([(total, total, 1.0, a)] if total else [])))]


def _check(first, *others):
    for name, _, layout in filter(None, others):
        if layout.shape != first.layout.shape:
            raise ShapeError(f"{name} is {layout.shape}; it must be {first.layout.shape}")


BLEND = Op(blend, _lower_blend)
ACCUMULATE = Op(accumulate, _lower_accumulate, returns=(), mutates=("total", "twin"))
BUTTERFLY = Op(butterfly, _lower_butterfly, _butterfly_results, returns=("out", "minus"), mutates=("total",))


def cases(kernel, gpu):
    dense = Layout.dense(FLOAT32, [100])
    yield ACCUMULATE.describe(dense._replace(strides=(2,)), dense, factor=2.0)
    yield ACCUMULATE.describe(dense, dense, dense)
    yield BUTTERFLY.describe(dense, dense)
    yield BUTTERFLY.describe(dense, dense, dense._replace(strides=(3,)))


def answers(call, operands, window):
    first, second, third = (None if one is None else load(one[window]) for one in operands)
    if call.op is ACCUMULATE:
        values = [one + call.options["factor"] * second for one in (first, third) if one is not None]
    else:
        values = [first + second, first - second, *([] if third is None else [third + first])]
    return [Expected(one, 0.0) for one in values]


SAMPLES = Samples(
    None,
    cases,
    lambda *given: answers(*given)[0],
    further_references=lambda *given: answers(*given)[1:],
)


def build(folder, arch):
    """The variant to pass as `config`."""
    from generator.compile import compiler
    from generator.compile.publish import publish
    from generator.compile.render import TEMPLATES
    from generator.compile.toolchain import toolchain_for

    templates = shutil.copytree(TEMPLATES, folder / "templates")
    (templates / Axpy.template).write_text(TEMPLATE)
    tools = toolchain_for("13")
    publish(folder / "cubins", compiler.compile_all([Axpy(arch)], tools, templates=templates), tools)
    return Library(folder / "cubins").variants(arch)[Axpy.name]


if __name__ == "__main__":
    # The manifest names the kernel's module, which must not be __main__.
    from tests.runtime import toy

    toy.build(Path(sys.argv[1]), ARCHS[sys.argv[2]])
