"""Which of a variant's choices select different code, so that tests can run one variant of each kind.

Every field counts, in the kernel and in its parts, unless its annotation says less. So does each part's
class, and each property that is marked as a trait.
"""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Iterator
from enum import Enum
from typing import Annotated, Any, NamedTuple, TypeVar

from tilewright.dtypes import DType
from tilewright.hardware import Arch

T = TypeVar("T")


class Effect(Enum):
    PROTOCOL = "may change who waits for whom"
    ARITHMETIC = "changes only how values are read and multiplied"
    CONSTANTS = "changes only constants of the same code"


Size = Annotated[int, Effect.CONSTANTS]
Arithmetic = Annotated[T, Effect.ARITHMETIC]


def trait(getter: T) -> T:
    """Goes under @property, where sizes select different code, as a tall tile takes two CTAs."""
    _DERIVED[getter] = Effect.PROTOCOL
    return getter


def arithmetic_trait(getter: T) -> T:
    """The same, if that code synchronises no differently."""
    _DERIVED[getter] = Effect.ARITHMETIC
    return getter


_DERIVED: dict[object, Effect] = {}


class Traits(NamedTuple):
    """Pairs of a choice's path, such as `mainloop.pingpong`, and its value."""

    protocol: frozenset[tuple[str, object]]
    arithmetic: frozenset[tuple[str, object]]


def traits_of(kernel: Any) -> Traits:
    choices = [("template", kernel.template, Effect.PROTOCOL), *_choices(kernel, "")]

    def having(wanted: Effect) -> frozenset[tuple[str, object]]:
        return frozenset((path, value) for path, value, effect in choices if effect is wanted)

    return Traits(having(Effect.PROTOCOL), having(Effect.ARITHMETIC))


def _choices(part: Any, prefix: str) -> Iterator[tuple[str, object, Effect]]:
    yield f"{prefix}class", type(part), Effect.PROTOCOL
    for name, effect in _effects(part.__class__).items():
        value = getattr(part, name)
        if isinstance(value, DType):
            # Types of one width differ only in how an instruction is spelt.
            yield prefix + name, value.bits, Effect.ARITHMETIC
        elif not dataclasses.is_dataclass(value):
            yield prefix + name, value, effect
        elif not isinstance(value, Arch):
            yield from _choices(value, f"{prefix}{name}.")


@functools.cache
def _effects(kind: Any) -> dict[str, Effect]:
    hints = typing.get_type_hints(kind, include_extras=True)
    effects = {}
    for field in dataclasses.fields(kind):
        declared = (note for note in typing.get_args(hints[field.name]) if isinstance(note, Effect))
        effects[field.name] = next(declared, Effect.PROTOCOL)
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, property) and member.fget in _DERIVED:
                effects[name] = _DERIVED[member.fget]
    return effects
