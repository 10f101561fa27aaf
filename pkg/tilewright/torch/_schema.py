"""An op's schema in torch.library, from its operands, its results and the annotations of its options.

A schema has no defaults, since the dispatcher drops arguments that equal theirs before it calls a rule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import torch

from tilewright.core.call import OpSpec
from tilewright.dtypes import as_dtype


class OptionType(NamedTuple):
    """How an option passes through the dispatcher, as one argument or several."""

    declaration: str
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


# By the types that an annotation admits, apart from None. A schema has no unions.
_TYPES: dict[frozenset[object], OptionType] = {
    frozenset([bool]): OptionType("bool{mark} {name}"),
    frozenset([int]): OptionType("SymInt{mark} {name}"),
    frozenset([float]): OptionType("float{mark} {name}"),
    frozenset([str]): OptionType("str{mark} {name}"),
    frozenset([object]): OptionType("ScalarType{mark} {name}", _encode_dtype),  # DTypeLike
    frozenset([bool, str]): OptionType(
        "str {name}", lambda flag: [str(flag)], lambda rest: as_flag(next(rest))
    ),
    frozenset([int, Sequence]): OptionType("int[] {name}", _encode_sizes, lambda rest: tuple(next(rest))),
    frozenset([int, Sequence, str]): OptionType(
        "int[] {name}, str? {name}_name",
        lambda value: [[0], value] if isinstance(value, str) else [*_encode_sizes(value), None],
        _decode_sizes_or_name,
    ),
}


def _admitted(hint: Any) -> set[object]:
    if get_origin(hint) is Literal:
        return set(map(type, get_args(hint)))
    if get_origin(hint) in (None, Sequence):
        return {get_origin(hint) or hint}
    return set().union(*map(_admitted, get_args(hint)))


def derive(op: OpSpec, options: Sequence[str], result_count: int) -> tuple[str, list[OptionType]]:
    """The schema without its name, and the type of each of those options."""
    hints = get_type_hints(op.function)
    types = [_TYPES[frozenset(_admitted(hints[name]) - {NoneType})] for name in options]
    declarations = [f"Tensor{f'({name}!)' * (name in op.mutates)}{{mark}} {{name}}" for name in op.operands]
    declared = zip(
        (*op.operands, *options), (*declarations, *(one.declaration for one in types)), strict=True
    )
    arguments = (text.format(name=name, mark="?" * op.is_optional(name)) for name, text in declared)
    results = "Tensor" if result_count == 1 else f"({', '.join(['Tensor'] * result_count)})"
    return f"({', '.join(arguments)}) -> {results}", types
