"""A GEMM kernel is a main loop and four policies, as in the C++. Each part speaks only for itself."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, make_dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

from tilewright.core.arguments import Arguments
from tilewright.core.kernel import Cost, Kernel, Launch, SlowPath, Workspace
from tilewright.core.matrices import Matrices
from tilewright.core.mma import MMA_M
from tilewright.core.tile import WARPGROUP_WARPS, OperandTile, round_up
from tilewright.core.traits import Arithmetic, Size, arithmetic_trait, trait
from tilewright.dtypes import FLOAT32, FLOAT_DTYPES, DType
from tilewright.gemm import dequantize, invariance
from tilewright.gemm.dequantize import Dequantize
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.slow_path import why_synchronous
from tilewright.hardware import MMA_SYNC, Gpu

# "nt": A is stored [m, k] and B [n, k]. "tn": A is stored [k, m] and B [k, n].
LAYOUTS = ("nt", "nn", "tn", "tt")


@dataclass(frozen=True)
class Part(ABC):  # noqa: B024
    """Its fields are its free choices. Its methods are given the kernel, to ask about the other parts."""

    arguments: ClassVar[type[Arguments] | None] = None

    def suffix(self, gemm: Gemm) -> str:
        """Its fragment of the kernel's name."""
        return ""

    def shared_bytes(self, gemm: Gemm) -> int:
        return 0

    def violations(self, gemm: Gemm) -> Iterable[str]:
        return ()

    def refusals(self, gemm: Gemm, problem: Any) -> Iterable[str]:
        return ()

    def cost_terms(self, gemm: Gemm, terms: Any) -> Any:
        """The main loop's terms, with what this part adds to them."""
        return terms

    def values(self, gemm: Gemm, problem: Any) -> Arguments | None:
        """Its `arguments`, for this problem."""
        return None


@dataclass(frozen=True)
class Mainloop(Part):
    """The pipeline and the MMAs of one instruction family. A stage holds one k-block of A and of B."""

    family: ClassVar[str]
    name: ClassVar[str]  # of its template in each op's folder

    dtype: DType
    layout: Arithmetic[str]
    tile_m: Size
    tile_n: Size
    tile_k: Size
    stages: Size

    @abstractmethod
    def shape_violations(self) -> Iterable[str]:
        """Why nothing else can even be derived from its sizes."""

    @abstractmethod
    def threads(self, gemm: Gemm) -> int: ...

    def resident_blocks(self, gemm: Gemm, shared_bytes: int) -> int:
        """On an SM that can give one block that much shared memory."""
        return gemm.scheduler.blocks_per_sm(gemm)

    @property
    @arithmetic_trait
    def swapped(self) -> bool:
        """Whether it computes the transpose: wgmma and tcgen05 take at least 64 rows, but 8 columns."""
        return self.tile_m < MMA_M and self.family != MMA_SYNC

    @property
    def mma_m(self) -> int:
        return self.tile_n if self.swapped else self.tile_m

    @property
    def mma_n(self) -> int:
        return self.tile_m if self.swapped else self.tile_n

    @property
    @trait
    def cta_group(self) -> int:
        """The blocks that share each MMA. Each holds its share of the tile's rows of A, and of B."""
        return 1

    @cached_property
    def a(self) -> OperandTile:
        """The MMA's first operand, which is the problem's B if swapped."""
        k_major = self.layout[1] == "t" if self.swapped else self.layout[0] == "n"
        return OperandTile.of(self.dtype, self.mma_m // self.cta_group, self.tile_k, k_major)

    @cached_property
    def b(self) -> OperandTile:
        k_major = self.layout[0] == "n" if self.swapped else self.layout[1] == "t"
        return OperandTile.of(self.dtype, self.mma_n // self.cta_group, self.tile_k, k_major)

    @property
    def stage_bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    @property
    def alignment(self) -> int:
        """Of its shared memory: a swizzle pattern has eight rows."""
        return 8 * max(self.a.swizzle_bytes, self.b.swizzle_bytes, 1)

    def sources(self, problem: MatmulProblem) -> tuple[Matrices, Matrices]:
        """What the tiles `a` and `b` are loaded from, row by row."""
        first, second = (problem.b, problem.a) if self.swapped else (problem.a, problem.b)
        return self.a.stored(first), self.b.stored(second)


class Scheduler(Part):
    """Which block takes which tiles and k-blocks. So it knows the time and the grid."""

    persistent = True  # a block takes tile after tile
    cluster = 1, 1  # the tiles, down and across, whose blocks multicast their common operand

    def blocks_per_sm(self, gemm: Gemm) -> int:
        return 1

    def auxiliaries(self, gemm: Gemm) -> tuple[Kernel[Any], ...]:
        return ()

    def least_seconds(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> float:
        return 0.0

    @abstractmethod
    def cost(self, gemm: Gemm, problem: Any, gpu: Gpu) -> Cost: ...

    @abstractmethod
    def launches(self, gemm: Gemm, problem: Any, gpu: Gpu, workspace: Workspace) -> list[Launch]: ...


class Loader(Part):
    """How a stage is filled."""

    loads: str  # the instruction that reads global memory: "ld", "cp" or "tma"
    layout_name = ""  # in the kernel's name, if the main loop's layout is not that of the operands
    decodes = False  # it takes quantised weights, and no others

    def producer_warps(self, gemm: Gemm) -> int:
        """Of a warp-specialised loop: those that come before the consumers."""
        return WARPGROUP_WARPS


class Product(Part):
    """How a k-block is multiplied and added to the accumulator."""

    dtypes: ClassVar[tuple[DType, ...]] = FLOAT_DTYPES
    scaled = False
    promotes = False  # each k-block is summed alone, then scaled and added in registers

    def precision(self, dtype: DType) -> str:
        return "tf32" if dtype is FLOAT32 else "strict"

    def tmem_load_cols(self, pass_cols: int) -> int:
        """What leaves TMEM at a time. Promotion holds two such loads beside the whole tile."""
        return min(32, pass_cols) if self.promotes else pass_cols


class Epilogue(Part):
    """How the accumulator becomes the result."""

    def pass_cols(self, gemm: Gemm) -> int:
        """How many of the accumulator's columns it takes at a time."""
        return int(gemm.mainloop.mma_n)

    def slowness(self, gemm: Gemm, problem: MatmulProblem) -> float:
        """Its time, against that of plain TMA stores."""
        return 1.0


G = TypeVar("G", bound="Gemm")


@dataclass(frozen=True)
class Gemm(Kernel[Any]):
    """Each op has a subclass, which names the op and its templates.

    Unless its loader decodes them, it dequantises quantised weights into the workspace, as part of its price.
    """

    takes_quantized: ClassVar[bool] = False

    mainloop: Any  # a Mainloop, which each policy knows to be of a family that it serves
    scheduler: Scheduler
    loader: Loader
    product: Product
    epilogue: Epilogue

    # Its settings.
    dtype = property(attrgetter("mainloop.dtype"))
    layout = property(attrgetter("mainloop.layout"))
    tile_m = property(attrgetter("mainloop.tile_m"))
    tile_n = property(attrgetter("mainloop.tile_n"))
    tile_k = property(attrgetter("mainloop.tile_k"))
    stages = property(attrgetter("mainloop.stages"))
    tma = property(lambda self: self.loader.loads == "tma")
    async_copy = property(lambda self: self.loader.loads != "ld")
    tf32 = property(lambda self: self.precision == "tf32")
    fp16_accumulate = property(lambda self: self.precision == "fp16")

    @property
    def policies(self) -> tuple[Scheduler, Loader, Product, Epilogue]:
        return self.scheduler, self.loader, self.product, self.epilogue

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.mainloop, self.scheduler, self.loader, self.product, self.epilogue

    def resized(self: G, **choices: Any) -> G:
        """With other choices for its main loop."""
        return type(self)(self.arch, replace(self.mainloop, **choices), *self.policies)

    @cached_property
    def precision(self) -> str:
        return self.product.precision(self.mainloop.dtype)

    @cached_property
    def name(self) -> str:
        loop = self.mainloop
        inputs = {"tf32": "tf32", "fp16": "f16acc16"}.get(
            self.product.precision(loop.dtype), loop.dtype.short
        )
        sizes = f"{loop.tile_m}x{loop.tile_n}x{loop.tile_k}_s{loop.stages}"
        words = [self.op, self.arch.short, inputs, self.loader.layout_name or loop.layout, sizes]
        return "_".join(filter(None, words + [part.suffix(self) for part in self.parts]))

    @property
    def threads(self) -> int:
        return int(self.mainloop.threads(self))

    @cached_property
    def shared_bytes(self) -> int:
        return round_up(sum(part.shared_bytes(self) for part in self.parts), self.mainloop.alignment)

    @cached_property
    def blocks_per_sm(self) -> int:
        return int(self.mainloop.resident_blocks(self, self.arch.shared_bytes))

    @cached_property
    def cost_terms(self) -> Any:
        """All that the family's cost model knows of it."""
        return functools.reduce(lambda terms, part: part.cost_terms(self, terms), self.parts, None)

    @property
    def auxiliaries(self) -> tuple[Kernel[Any], ...]:
        dequantizes = self.takes_quantized and self.dtype.size == 2 and not self.loader.decodes
        return *self.scheduler.auxiliaries(self), *(Dequantize(self.arch),) * dequantizes

    def dequantizes(self, problem: Any) -> bool:
        return self.takes_quantized and problem.quantized and not self.loader.decodes

    @cached_property
    def arguments(self) -> Any:  # type: ignore[override]
        structs: list[Any] = [policy.arguments for policy in self.policies]
        return _arguments(*structs)

    def violations(self) -> Iterator[str]:
        loop = self.mainloop
        if loop.family not in (MMA_SYNC, self.arch.family):
            yield f"{self.arch} has no {loop.family}"
        elif loop.dtype not in self.product.dtypes or loop.layout not in LAYOUTS:
            yield f"there is no {loop.dtype} {loop.layout} kernel"
        elif misshapen := list(loop.shape_violations()):
            yield from misshapen
        else:
            if loop.stages < 2:
                yield "one stage is filled while another is read, which takes two"
            for part in self.parts:
                yield from part.violations(self)
            yield from super().violations()

    def refusal(self, problem: Any, gpu: Gpu) -> str | None:
        # Planning a new shape asks every variant, and most are of another dtype.
        if problem.op == self.op and problem.a.dtype is not self.mainloop.dtype:
            return self._wrong_dtype(problem.a)
        return Kernel.refusal(self, problem, gpu)

    def _wrong_dtype(self, a: Matrices) -> str:
        return f"{a.name} is {a.dtype.name}, not {self.mainloop.dtype.name}"

    def refusals(self, problem: Any) -> Iterator[str]:
        if self.dequantizes(problem):
            yield from dequantize.refusals(problem)
            yield from self.refusals(dequantize.dequantized(problem, Workspace(0))[0])
            return
        if self.loader.decodes and not problem.quantized:
            yield "it takes only quantised weights"
            return
        if problem.a.dtype is not self.mainloop.dtype:
            yield self._wrong_dtype(problem.a)
        if problem.precision != self.precision:
            yield f"its precision is {self.precision}, not {problem.precision}"
        if getattr(problem, "batch_invariant", False):
            yield from invariance.refusals(self, problem)
        for refusals in self._refusers:
            yield from refusals(self, problem)

    @cached_property
    def _refusers(self) -> list[Callable[[Gemm, Any], Iterable[str]]]:
        """Without the parts that refuse nothing, which planning would ask in vain."""
        return [part.refusals for part in self.parts[::-1] if type(part).refusals is not Part.refusals]

    def slow_path(self, problem: Any) -> SlowPath | None:
        if self.dequantizes(problem):
            return self.slow_path(dequantize.dequantized(problem, Workspace(0))[0])
        return None if self.async_copy else why_synchronous(problem, self.arch)

    def cost(self, problem: Any, gpu: Gpu) -> Cost:
        if not self.dequantizes(problem):
            return self.scheduler.cost(self, problem, gpu)
        plain, decodings = dequantize.dequantized(problem, Workspace(0))
        cost, seconds = self.cost(plain, gpu), sum(one.seconds(gpu) for one in decodings)
        return Cost(
            cost.seconds + seconds, cost.waves, cost.bound if cost.seconds > seconds else "dequantising"
        )

    def launches(self, problem: Any, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        if not self.dequantizes(problem):
            return self.scheduler.launches(self, problem, gpu, workspace)
        plain, decodings = dequantize.dequantized(problem, workspace)
        return [*map(Dequantize(self.arch).launch, decodings), *self.launches(plain, gpu, workspace)]

    def launch(self, problem: Any, schedule: Arguments, clusters: int, cluster_blocks: int = 1) -> Launch:
        """For the scheduler, which gives its own arguments and the grid."""
        others = (policy.values(self, problem) for policy in self.policies[1:] if policy.arguments)
        arguments = self.arguments(*problem.sizes[1:], schedule, *others)
        return Launch(self, arguments, clusters * cluster_blocks, cluster_blocks)


@functools.cache
def _arguments(*structs: Any) -> Any:
    """The problem's sizes, and a struct for each policy that has one."""
    policies = zip(("scheduler", "loader", "product", "epilogue"), structs, strict=True)
    fields = [("m", int), ("n", int), ("k", int), *((name, struct) for name, struct in policies if struct)]
    return make_dataclass("GemmArguments", fields, bases=(Arguments,), frozen=True)
