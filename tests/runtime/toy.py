"""An op of two launches and a workspace, made as any op is: out = 2 a + 3 b, on float32 vectors."""

import shutil
from dataclasses import dataclass

from generator.compile import compiler
from generator.compile.publish import publish
from generator.compile.render import TEMPLATES
from generator.compile.toolchain import toolchain_for
from tilewright.core.arguments import Address, Arguments, Int64
from tilewright.core.kernel import Cost, Kernel, Launch
from tilewright.core.lowering import Lowering, Operand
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
class BlendProblem:
    a: Operand
    b: Operand
    out: Operand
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
        (size,) = problem.out.layout.shape
        a, b, out = ((Address(x.slot), x.layout.strides[0]) for x in (problem.a, problem.b, problem.out))
        workspace.reserve(1)
        partial = workspace.reserve(4 * size), 1

        def axpy(z, x, factor, y):
            arguments = AxpyArguments(size, factor, x[0], y[0], z[0], x[1], y[1], z[1])
            return Launch(self, arguments, -(-size // self.threads))

        return [axpy(partial, a, 3.0, b), axpy(out, partial, 1.0, a)]


def blend(a, b, *, out=None, config=None, stream=None):
    return BLEND.run((a, b), (config,), out, stream)


def _lower(a, b, out):
    result = out.holding(a.layout.dtype, a.layout.shape)
    return Lowering(result.layout, [BlendProblem(a, b, result)], elementwise=True)


BLEND = Op(blend, _lower)


def build(folder, arch):
    """The variant to pass as `config`."""
    templates = shutil.copytree(TEMPLATES, folder / "templates")
    (templates / Axpy.template).write_text(TEMPLATE)
    tools = toolchain_for("13")
    publish(folder / "cubins", compiler.compile_all([Axpy(arch)], tools, templates=templates), tools)
    return Library(folder / "cubins").variants(arch)[Axpy.name]
