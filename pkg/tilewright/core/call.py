"""What an op is, and a call of one with a layout in place of each array."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from tilewright.config import UNCONSTRAINED, Config
from tilewright.core.kernel import Kernel, Problem
from tilewright.core.layout import Layout
from tilewright.core.lowering import Lowering, Operand, Output, Result
from tilewright.core.quantized import PackedWeight, Quantized, quantized_named
from tilewright.core.sizes import EXACT_SIZES, Trace
from tilewright.errors import ShapeError, UnsupportedError


@dataclass(eq=False, repr=False)
class OpSpec:
    """An op's names, the shapes of its results, and its lowering. It never sees an array or the driver.

    Args:
        function: The public function. It hands `run` its arrays, and then its options and its config, in
            the order of `lower`'s parameters.
        lower: Takes an Operand (or None) for each array, an Output, and by keyword the options, and `config`
            if it asks for that. It checks them, and gives the problems in launch order.
        result_rule: Gives a Result for each name in `returns`. It takes by name whichever operands and
            options it needs. Their sizes may be symbolic, so it leaves the checks to `lower`. An op with no
            rule cannot be traced, and its `lower` gives a Lowering, which includes the result.
        returns: The results' names. The caller may supply the first if it is "out". A result `x` is made
            only on request if the op has an option `return_x`.
        mutates: The operands that it writes.
        replaces: The operands of which `out` may be the very same view, such as a residual.
        interleaved: The operands that it writes and that may overlap each other, unless they start together.
        quantizable: The operands that may be a tw.QuantizedWeight. `lower` is shown its shape, and a dtype
            that is Quantized.
        elementwise: Whether `out` may be the very same view as an operand.
        varying: By operand, the axes whose sizes change from call to call, and are best bound at launch. By
            default they are the first operand's rows: all its axes but the last, or its only one. In an array
            that is not named, they are those with the size of one of these. No result depends on it.
        into: For an op whose `out` is a tuple of all its results: the op that serves such a call. It takes
            them as its last operands, and mutates them.
        public: Whether `tw.plan` takes its function.
    """

    function: Callable[..., Any]
    lower: Callable[..., Sequence[Problem] | Lowering]
    result_rule: Callable[..., Sequence[Result]] = lambda: ()
    returns: tuple[str, ...] = ("out",)
    mutates: tuple[str, ...] = ()
    replaces: tuple[str, ...] = field(default=(), kw_only=True)
    interleaved: tuple[str, ...] = field(default=(), kw_only=True)
    into: OpSpec | None = field(default=None, kw_only=True)
    quantizable: tuple[str, ...] = field(default=(), kw_only=True)
    elementwise: bool = False
    public: bool = True
    varying: Mapping[str, slice] | None = None

    def __post_init__(self) -> None:
        self.run: Callable[..., Any]  # the runtime's Op provides it
        self.name, self.signature = self.function.__name__, inspect.signature(self.function)
        self._optional = {
            name
            for name, one in self.signature.parameters.items()
            if one.default is None or str(one.annotation).endswith("| None")
        }
        self._rule_takes = tuple(inspect.signature(self.result_rule).parameters)
        parameters = inspect.signature(self.lower).parameters.values()
        self.operands = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)[:-1]
        self.options = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "config")
        self._quantizable_slots = tuple(map(self.operands.index, self.quantizable))
        self.reads_config = any(p.name == "config" for p in parameters)

    def __repr__(self) -> str:
        return f"tw.{self.name}"

    def is_optional(self, name: str) -> bool:
        return name in self._optional

    def result_names(self, options: Mapping[str, Any]) -> list[str]:
        return [name for name in self.returns if options.get(f"return_{name}", True)]

    def results(self, operands: Mapping[str, Operand | None], options: Mapping[str, Any]) -> list[Result]:
        """The one statement of what a call returns. Lowering, allocation and torch's fakes all read it."""
        known, made = {**operands, **options}, self.result_names(options)
        results = self.result_rule(**{name: known[name] for name in self._rule_takes})
        return [result for name, result in zip(self.returns, results, strict=False) if name in made]

    def arrays(self, operands: Sequence[Any], out: Any) -> dict[str, Any]:
        """By name and in the order of their slots, with `out` only if it is given."""
        return dict(zip(self.operands, operands, strict=True)) | ({} if out is None else {"out": out})

    def by_result(self, out: Any) -> dict[str, Any]:
        """Of an `out` for `into`."""
        if not isinstance(out, tuple | list) or len(out) != len(self.returns):
            raise ShapeError(f"out is {out!r}; it must be a tuple of arrays: ({', '.join(self.returns)})")
        return dict(zip(self.returns, out, strict=True))

    def unpacked(
        self, operands: tuple[Any, ...], options: tuple[Any, ...]
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
        """With its bytes in place of each quantised weight, if there is any.

        One more option then follows the config: the names of their packings, with "-" for an ordinary array.
        """
        arrays, names = list(operands), []
        for slot in self._quantizable_slots:
            if isinstance(weight := operands[slot], PackedWeight):
                arrays[slot] = weight._data
            names.append("-" if weight is arrays[slot] else weight._name)
        return (tuple(arrays), (*options, " ".join(names))) if names.count("-") < len(names) else None

    def bind(self, *positional: Any, **named: Any) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """The public function's arguments, as its arrays and the options that `run` takes."""
        bound = self.signature.bind(*positional, **named)
        bound.apply_defaults()
        given = bound.arguments
        operands, options = (
            tuple(map(given.get, names)) for names in (self.operands, (*self.options, "config"))
        )
        operands, options = self.unpacked(operands, options) or (operands, options)
        return self.arrays(operands, given.get("out")), options

    def packings(self, options: tuple[Any, ...]) -> dict[str, Quantized]:
        """By operand, from the options that `unpacked` gave."""
        return self.packings_named(options[-1] if len(options) > len(self.options) + 1 else None)

    def packings_named(self, names: str | None) -> dict[str, Quantized]:
        pairs = zip(self.quantizable, (names or "").split(), strict=False)
        return {operand: quantized_named(name) for operand, name in pairs if name != "-"}

    def call(self, layouts: Mapping[str, Layout | None], options: tuple[Any, ...]) -> Call:
        *values, config = options[: len(self.options) + 1]
        if not isinstance(config, Config | None) and not isinstance(getattr(config, "kernel", None), Kernel):
            raise ShapeError(f"config must be a tw.Config or None, not {config!r}")
        operands = tuple(layouts[name] for name in self.operands)
        named = dict(zip(self.options, values, strict=True))
        return Call(self, operands, named, layouts.get("out"), config, self.packings(options))

    def describe(self, *positional: Any, **named: Any) -> Call:
        """A call as the public function would take it, with a Layout in place of each array."""
        return self.call(*self.bind(*positional, **named))


class Pinned(Protocol):
    """A compiled variant. Whoever tests or times one passes it in place of a Config."""

    kernel: Kernel[Any]


class Call(NamedTuple):
    op: OpSpec
    operands: tuple[Layout | None, ...]
    options: dict[str, Any]
    out: Layout | None
    config: Config | Pinned | None
    packings: Mapping[str, Quantized] = MappingProxyType(
        {}
    )  # of the operands that are quantised weights' bytes

    @property
    def constraints(self) -> Config:
        if self.config is None or isinstance(self.config, Config):
            return self.config or UNCONSTRAINED
        return Config(fp16_accumulate=self.config.kernel.settings.fp16_accumulate)

    @property
    def named(self) -> dict[str, Operand | None]:
        pairs = enumerate(zip(self.op.operands, self.operands, strict=True))
        named = {name: layout and Operand(name, slot, layout) for slot, (name, layout) in pairs}
        for name, dtype in self.packings.items():
            if not (packed := named[name]) or not packed.layout.serves_as(dtype.storage):
                raise ShapeError(
                    f"{name} is {packed and packed.layout}; {dtype} is packed as {dtype.storage}"
                )
            named[name] = packed._replace(layout=dtype.layout)
        return named

    def traced(self, axes: Sequence[int]) -> tuple[Call, Trace] | None:
        """The call with a Size for each varying axis and for the strides outside it, if it has any such axis.

        `axes` has the shapes of all the arrays that are given, and then their strides.
        """
        layouts = dict(zip((*self.op.operands, "out"), (*self.operands, self.out), strict=True))
        given = {name: layout for name, layout in layouts.items() if layout}
        named = self.op.varying
        if named is None:
            named = {name: slice(len(given[name].shape) - 1 or 1) for name in list(given)[:1]}
        sizes = {size for name in named.keys() & given for size in given[name].shape[named[name]]}
        if not (sizes := {size for size in sizes if size > EXACT_SIZES}):
            return None

        places, start, to_strides = {}, 0, len(axes) // 2
        varying: set[int] = set()
        for name, layout in given.items():
            places[name] = own = range(start, start := start + len(layout.shape))
            for axis in own[named.get(name, slice(None))]:
                if axes[axis] in sizes:
                    reach = abs(axes[to_strides + axis]) * axes[axis]
                    outside = (to_strides + one for one in own if 0 < reach <= abs(axes[to_strides + one]))
                    varying.update((axis, *outside))
        trace = Trace(axes, varying)
        for name, own in places.items():
            shape, strides = (tuple(trace.inputs[at + own.start : at + own.stop]) for at in (0, to_strides))
            layouts[name] = given[name]._replace(shape=shape, strides=strides)
        *operands, out = layouts.values()
        return self._replace(operands=tuple(operands), out=out), trace

    def lower(self) -> Lowering:
        op, operands, options = self.op, self.named, self.options
        out = Output(len(operands), self.out, op.result_names(options), lambda: op.results(operands, options))
        config = {"config": self.constraints} if op.reads_config else {}
        lowered = op.lower(*operands.values(), out, **options, **config)
        problems = lowered.problems if isinstance(lowered, Lowering) else lowered
        # A problem that has this attribute holds its kernels to the promise.
        if self.constraints.batch_invariant and not all(getattr(p, "batch_invariant", 0) for p in problems):
            raise UnsupportedError(
                f"config has batch_invariant=True, which {op.function.__name__} cannot promise: "
                "the order of its sums may depend on the size of the batch"
            )
        if isinstance(lowered, Lowering):
            return lowered
        results = [one.layout for one in out.results]
        return Lowering(results, lowered, out.scratch().nbytes, op.elementwise, out.repeats)
