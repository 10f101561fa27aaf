"""An op's schema in torch.library, from its operands, its results and the annotations of its options.

Exported programs hold calls of these schemas, so a schema only ever grows at its end, by an argument whose
default is None. The dispatcher drops last arguments that equal their defaults before it calls a rule.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.config import Config
from tilewright.core.call import OpSpec
from tilewright.core.hints import Activation, DTypeLike, Padding, Precision
from tilewright.core.quantized import Quantized
from tilewright.dtypes import as_dtype
from tilewright.errors import ShapeError
from tilewright.ops.attention.checks import Window
from tilewright.ops.attention.problem import Alignment

LIBRARY = torch.library.Library("tilewright", "DEF")
Arguments = dict[str, Any]  # of a schema, by name
_CONFIG_DEFAULTS = tuple((field.name, field.default) for field in dataclasses.fields(Config))


class OptionType(NamedTuple):
    """How an option passes through the dispatcher, as one argument or several."""

    declaration: str  # with {0} for its name
    encode: Callable[[Any], list[Any]] = lambda value: [value]
    decode: Callable[[Iterator[Any]], Any] = next


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _dtype_name(dtype: object) -> str:
    return as_dtype(dtype).name


def _encode_dtype(dtype: object) -> list[Any]:
    return [dtype if dtype is None or isinstance(dtype, torch.dtype) else getattr(torch, _dtype_name(dtype))]


def _encode_sizes(sizes: Any) -> list[Any]:
    return [list(sizes) if isinstance(sizes, Sequence) else [sizes]]


def _decode_sizes_or_name(arguments: Iterator[Any]) -> Any:
    sizes, name = next(arguments), next(arguments)
    return tuple(sizes) if name is None else name


def _encode_window(window: Any) -> list[Any]:
    return [None, *window] if isinstance(window, tuple | list) and len(window) == 2 else [window, None, None]


def _decode_window(arguments: Iterator[Any]) -> Any:
    """A call that has both forms gets all three values, which the op refuses."""
    count, sides = next(arguments), (next(arguments), next(arguments))
    if all(side is None for side in sides):
        return count
    return sides if count is None else (count, *sides)


def as_flag(text: str) -> bool | str:
    return {"False": False, "True": True}.get(text, text)


def encode_config(config: Config | None) -> str | None:
    """As it would be typed, so that a graph shows it. torch.compile traces this, and guards each field."""
    if config is None:
        return None
    check_config(config)
    fields = []
    for name, default in _CONFIG_DEFAULTS:
        if (value := getattr(config, name)) != default:
            # index() fixes a size that was made symbolic.
            fields.append(f"{name}={value if isinstance(value, bool) else operator.index(value)}")
    return ", ".join(fields)


def check_config(config: object) -> None:
    if config is not None and not isinstance(config, Config):
        raise ShapeError(f"config must be a tw.Config or None, not {config!r}")


@functools.cache
def decode_config(text: str | None) -> Config | None:
    if not text:
        return None
    try:
        fields = (field.split("=") for field in text.split(","))
        return Config(**{name.strip(): ast.literal_eval(value) for name, value in fields})
    except (SyntaxError, TypeError, ValueError) as error:
        raise ShapeError(
            f"config is {text!r}; it must hold the arguments of a tw.Config, such as 'batch_invariant=True'"
        ) from error


# By the annotation in the op's public function. A schema has no unions.
_TYPES: dict[object, OptionType] = {
    bool: OptionType("bool {0}"),
    int: OptionType("int {0}"),
    str: OptionType("str {0}"),
    str | None: OptionType("str? {0}"),
    float: OptionType("float {0}"),
    float | None: OptionType("float? {0}"),
    int | None: OptionType("SymInt? {0}"),
    Window: OptionType("SymInt? {0}, SymInt? {0}_left, SymInt? {0}_right", _encode_window, _decode_window),
    Precision | str: OptionType("str {0}"),
    Activation | str | None: OptionType("str? {0}"),
    DTypeLike: OptionType("ScalarType? {0}", _encode_dtype),
    bool | Alignment: OptionType("str {0}", lambda flag: [str(flag)], lambda rest: as_flag(next(rest))),
    int | Sequence[int]: OptionType("int[] {0}", _encode_sizes, lambda rest: tuple(next(rest))),
    int | Sequence[int] | Padding | str: OptionType(
        "int[] {0}, str? {0}_name",
        lambda value: [[0], value] if isinstance(value, str) else [*_encode_sizes(value), None],
        _decode_sizes_or_name,
    ),
}


def _optional(kind: OptionType, default: Any) -> OptionType:
    """For an appended option, where None must stand for the function's default."""
    if default is None:
        return kind

    def decode(arguments: Iterator[Any]) -> Any:
        value = kind.decode(arguments)
        return default if value is None else value

    return OptionType(kind.declaration.replace("? ", " ").replace(" ", "? "), kind.encode, decode)


class Schema:
    """Defines `torch.ops.tilewright.<name>`: its operands, its options, any residual, and its config.

    A quantised weight is passed as its bytes, which `packings` then describes: see OpSpec.unpacked.

    Args:
        op: The op of ours that it runs.
        fixed: The op's last options, if they ask for results. A schema has a fixed number of those, so
            `return_lse=True` makes another op, `<name>_with_lse`.
        appended: The arguments that it gained after a release, which go last, in this order.
    """

    def __init__(self, op: OpSpec, fixed: dict[str, bool], appended: tuple[str, ...] = ()) -> None:
        self.op, self._fixed = op, tuple(fixed.values())
        self.name = op.name + "".join(option.replace("return", "_with") for option in fixed if fixed[option])
        parameters = inspect.signature(op.function, eval_str=True).parameters
        types = {name: _TYPES[parameters[name].annotation] for name in op.options if name not in fixed}
        types |= {
            name: _optional(types[name], parameters[name].default) for name in appended if name in types
        }
        self._types, self._decodes = list(types.values()), any(x.decode is not next for x in types.values())

        tensors = [f"Tensor{f'({x}!)' * (x in op.mutates)}{'?' * op.is_optional(x)} {x}" for x in op.operands]
        options = [part for name, kind in types.items() for part in kind.declaration.format(name).split(", ")]
        # In the op's own order.
        others = "str? config", *["str? packings"] * bool(op.quantizable)
        declared = {text.split()[-1]: text for text in (*tensors, *options, *others)}
        last = [name for name in ("residual", "config", "packings", *appended) if name in declared]
        self.names = (*(name for name in declared if name not in last), *last)
        self._places = tuple(map(list(declared).index, self.names))
        self._in_own_order = operator.itemgetter(*map(self.names.index, declared))

        arguments = ", ".join(declared[name] + "=None" * (name in last) for name in self.names)
        results = ", ".join(["Tensor"] * len(op.result_names(fixed)))
        LIBRARY.define(f"{self.name}({arguments}) -> ({results})", tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.tilewright, self.name).default

    def padded(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return arguments + (None,) * (len(self.names) - len(arguments))

    def named(self, arguments: tuple[Any, ...]) -> Arguments:
        return dict(zip(self.names, self.padded(arguments), strict=True))

    def packings(self, call: Arguments) -> dict[str, Quantized]:
        return self.op.packings_named(call.get("packings"))

    def encode(
        self, tensors: tuple[Any, ...], options: tuple[Any, ...], config: Config | None, packings: str | None
    ) -> list[Any]:
        parts = [
            part for kind, option in zip(self._types, options, strict=True) for part in kind.encode(option)
        ]
        arguments = [*tensors, *parts, encode_config(config), packings]
        return [arguments[place] for place in self._places]

    def decode(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The operands and the options that the op's `run` takes."""
        arguments, count = self._in_own_order(self.padded(arguments)), len(self.op.operands)
        packings = arguments[-1] if self.op.quantizable else None
        arguments = arguments[:-1] if self.op.quantizable else arguments
        options = arguments[count:-1]
        if self._decodes:
            rest = iter(options)
            options = tuple(kind.decode(rest) for kind in self._types)
        return arguments[:count], (
            *options,
            *self._fixed,
            decode_config(arguments[-1]),
            *filter(None, [packings]),
        )
