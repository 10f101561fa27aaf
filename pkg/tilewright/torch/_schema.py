"""An op's schema in torch.library, from its operands, its results and the annotations of its options.

A schema has no defaults, since the dispatcher drops arguments that equal theirs before it calls a rule.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.core.call import OpSpec
from tilewright.core.hints import Activation, DTypeLike, Padding, Precision
from tilewright.dtypes import as_dtype
from tilewright.ops.attention.problem import Alignment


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


def as_flag(text: str) -> bool | str:
    return {"False": False, "True": True}.get(text, text)


# By the annotation in the op's public function. A schema has no unions.
_TYPES: dict[object, OptionType] = {
    float: OptionType("float {0}"),
    float | None: OptionType("float? {0}"),
    int | None: OptionType("SymInt? {0}"),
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


def derive(op: OpSpec, fixed: dict[str, bool]) -> tuple[str, list[OptionType]]:
    """The schema without its name, and the type of each option that is not fixed."""
    parameters = inspect.signature(op.function, eval_str=True).parameters
    types = {name: _TYPES[parameters[name].annotation] for name in op.options if name not in fixed}
    arguments = [f"Tensor{f'({x}!)' * (x in op.mutates)}{'?' * op.is_optional(x)} {x}" for x in op.operands]
    arguments += [kind.declaration.format(name) for name, kind in types.items()]
    results = ["Tensor"] * len(op.result_names(fixed))
    return f"({', '.join(arguments)}) -> ({', '.join(results)})", list(types.values())
