"""Kernels that go wrong as candidates do, and clocks that say what a test wants. Workers import them too."""

import dataclasses
import os
import signal
import time

from tilewright import registry
from tilewright.errors import DriverError
from tilewright.ops.matmul.kernel import Matmul
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device

ROW = MatmulRow(m=64, n=64, k=64)


def native_arch():
    return library.shipped().arch_for(get_device(0).gpu)


def honest_kernels(count, row=ROW):
    """Shipped ones that take the row. The model's favourite is first."""
    gpu, (problem,) = get_device(0).gpu, row.call().lower().problems
    shipped = [variant.kernel for variant in library.shipped().variants(native_arch()).values()]
    able = [kernel for kernel in shipped if kernel.refusal(problem, gpu) is None]
    return sorted(able, key=lambda kernel: (kernel.cost(problem, gpu).seconds, kernel.name))[:count]


class Saboteur(Matmul):
    """A sound kernel, launched on a problem that `spoil` has changed."""

    @classmethod
    def make(cls):
        baseline = (
            kernel for group in registry.spaces()["matmul"].baseline(native_arch()) for kernel in group
        )
        (problem,), gpu = ROW.call().lower().problems, get_device(0).gpu
        sound = next(one for one in baseline if type(one) is Matmul and not one.refusal(problem, gpu))
        return cls(**{field.name: getattr(sound, field.name) for field in dataclasses.fields(sound)})

    @property
    def name(self):
        return f"matmul_{type(self).__name__.lower()}"

    def launches(self, problem, gpu, workspace):
        return super().launches(self.spoil(problem), gpu, workspace)


class HalfOutput(Saboteur):
    def spoil(self, problem):
        rows = max(problem.c.rows // 2, 1)
        return dataclasses.replace(problem, a=problem.a._replace(rows=rows), c=problem.c._replace(rows=rows))


class HalfSum(Saboteur):
    def spoil(self, problem):
        cols = max(problem.a.cols // 2, 1)
        return dataclasses.replace(problem, a=problem.a._replace(cols=cols), b=problem.b._replace(cols=cols))


class Stray(Saboteur):
    def spoil(self, problem):
        return dataclasses.replace(problem, c=problem.c._replace(address=problem.c.address.plus(1 << 42)))


@dataclasses.dataclass
class Clock:
    """Gives each variant's time from a table, or does what the table says instead."""

    table: dict

    def __call__(self, stream, graph, key):
        match self.table.get(key.variant, 50.0):
            case "hang":
                time.sleep(3600)
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "out of memory":
                raise DriverError("cuGraphLaunch failed with CUDA_ERROR_OUT_OF_MEMORY: out of memory")
            case microseconds:
                return microseconds
