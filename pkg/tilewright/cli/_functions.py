"""From the rows of a workload to the functions that `export` writes: their names, calls and parameters."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tilewright import registry
from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.lowering import require_storable
from tilewright.core.quantized import Quantized, quantized_named
from tilewright.core.row import Row
from tilewright.errors import Error, ShapeError
from tilewright.measure.workload import Entry
from tilewright.runtime.archive import SlotSource
from tilewright.runtime.launch_plan import slots_of

LONGEST_NAME = 64
# Each export has these functions of its own.
OWN_NAMES = ("load", "message")
# Three counts show how a size follows the count: its slope, its constant, and to what it is rounded up.
SAMPLE_TOKENS = (17, 32, 48)

# Takes a place in a file, and what to say of it.
Warn = Callable[[str, str], None]


class Parameter(NamedTuple):
    """A pointer that a function takes."""

    name: str
    written: bool
    layout: Layout  # with the most tokens
    samples: list[Layout]  # with each of SAMPLE_TOKENS
    packing: Quantized | None


def identifier(text: str) -> str:
    """Lower-case ASCII letters, digits and single underscores. Other letters are spelt as code points."""
    letters = (one for one in unicodedata.normalize("NFKD", text).lower() if not unicodedata.combining(one))
    spelt = "".join(f"_u{ord(one):04x}_" if one.isalnum() and not one.isascii() else one for one in letters)
    return "_".join(re.findall("[a-z0-9]+", spelt))[:LONGEST_NAME].rstrip("_")


class Function:
    """A row's call for any token count, with what its `options` cell adds."""

    def __init__(self, name: str, entry: Entry, warn: Warn) -> None:
        self.name, self.entry = name, entry
        for column, size in (fixed := entry.row.defaults_to_fix()).items():
            warn(entry.place, f"{column} is empty, so it is {size}; the kernel skips whatever lies past that")
        self._row = dataclasses.replace(entry.row, **fixed)
        self.most_tokens = _tokens_of(entry.row)
        self._numbers: dict[str, float] = {}
        self._strides: dict[str, tuple[int, int]] = {}  # each with its axis
        self._packings: dict[str, Quantized] = {}
        self._views = registry.workload_samples()[entry.op].views(self._row.call())
        self._read_options(warn)

        largest, views = self.call(self.most_tokens), self._views
        self.op, self.options, slots = largest.op, largest.options, slots_of(largest, largest.lower())
        samples = [self._layouts(tokens) for tokens in SAMPLE_TOKENS]
        self.parameters = [
            Parameter(name, written, layout, [one[name] for one in samples], largest.packings.get(name))
            for name, layout, written, *_ in slots
            if layout and name not in views
        ]
        for one in self.parameters:
            require_storable(one.name, one.layout)
        places = {one.name: index for index, one in enumerate(self.parameters)}
        self.sources = [
            SlotSource(
                places.get(views.get(slot.name, slot.name), -1), *self._columns(slot.name, slot.layout)
            )
            for slot in slots
        ]
        self.sources.append(SlotSource(len(self.parameters)))

    def call(self, tokens: int) -> Call:
        call = _with_tokens(self._row, tokens).call()
        layouts = call.op.arrays(call.operands, call.out)
        if "out" in self._strides:
            layouts["out"] = call.lower().results[0]
        layouts |= {name: packing.storage for name, packing in self._packings.items()}
        for name, (axis, stride) in self._strides.items():
            layouts[name] = _spaced(layouts[name], axis, stride)
        return call._replace(
            operands=tuple(layouts[name] for name in call.op.operands),
            options=call.options | self._numbers,
            out=layouts.get("out"),
            packings={**call.packings, **self._packings},
        )

    def _layouts(self, tokens: int) -> dict[str, Layout]:
        call = self.call(tokens)
        return {slot.name: slot.layout for slot in slots_of(call, call.lower()) if slot.layout}

    def _dense_by_tokens(self, call: Call) -> dict[str, tuple[int, int]]:
        """The arrays that are a dense run of elements for each token: that axis, and the run's length."""
        found, (fewer, more) = {}, map(self._layouts, SAMPLE_TOKENS[1:])
        for name in fewer.keys() & {*call.op.operands, "out"} - {*self._views, *self._views.values()}:
            shape, strides = more[name].shape, more[name].strides
            grown = [axis for axis, size in enumerate(fewer[name].shape) if size != shape[axis]]
            if more[name].is_dense and len(grown) == 1 and math.prod(shape[: grown[0]]) == 1 < len(shape):
                found[name] = grown[0], strides[grown[0]]
        return {name: found[name] for name in more if name in found}

    def _read_options(self, warn: Warn) -> None:
        call = self.call(self.most_tokens)
        parameters, spaceable = call.op.signature.parameters, self._dense_by_tokens(call)
        numbers = [name for name in call.options if "float" in str(parameters[name].annotation).lower()]
        known = [*numbers, *(f"{name}_stride" for name in spaceable), *call.packings]
        for word in re.sub(r"\s*=\s*", "=", self.entry.options).split():
            key, _, text = word.rstrip(",;").partition("=")
            if (key := key.lower()) not in known or not text:
                raise ShapeError(
                    f"options has {word!r}; each word must be name=value, once for any of {', '.join(known)}"
                )
            known.remove(key)
            if key in numbers:
                self._numbers[key] = _number(key, text)
            elif key in call.packings:
                self._packings[key] = _packing(key, text, call.packings[key])
            else:
                axis, least = spaceable[key.removesuffix("_stride")]
                self._strides[key.removesuffix("_stride")] = axis, _stride(key, text, least)
        # A row only says that it has a softcap, say, since the value changes no kernel's speed.
        for name in (name for name in numbers if name in known):
            if (value := call.options[name]) != parameters[name].default:
                warn(
                    self.entry.place,
                    f"{name} is taken to be {value}; give yours in options, as {name}={value}",
                )

    def _columns(self, name: str, layout: Layout | None) -> tuple[int, ...]:
        """A SlotSource's pitch and width."""
        if not layout or name not in self._strides:
            return ()
        axis, _ = self._strides[name]
        return layout.byte_strides[axis], layout.without_gaps.byte_strides[axis]


def functions_of(entries: Iterable[Entry], prefix: str, warn: Warn) -> list[Function]:
    """Rows that differ only in their token counts make one function."""
    largest: dict[object, Entry] = {}
    for entry in entries:
        key = entry.name, _with_tokens(entry.row, 1), entry.row.token_columns, entry.options
        largest[key] = max(largest.get(key, entry), entry, key=lambda one: _tokens_of(one.row))

    functions, taken = [], {*OWN_NAMES}
    for entry in largest.values():
        wanted = identifier(entry.name) or entry.op
        names = itertools.chain([wanted], (f"{wanted}_{count}" for count in itertools.count(2)))
        name = next(name for name in names if taken.isdisjoint((name, f"{name}_workspace")))
        taken.update((name, f"{name}_workspace"))
        if name != wanted:
            warn(entry.place, f"{prefix}_{wanted} is taken, so this is {prefix}_{name}; rename the row")
        try:
            functions.append(Function(f"{prefix}_{name}", entry, warn))
        except Error as error:
            raise Error(f"{entry.place}: {error}") from None
    return functions


def _tokens_of(row: Row) -> int:
    return int(getattr(row, row.token_columns[0])) if row.token_columns else 1


def _with_tokens(row: Row, tokens: int) -> Row:
    return dataclasses.replace(row, **dict.fromkeys(row.token_columns, tokens))


def _spaced(layout: Layout, axis: int, stride: int) -> Layout:
    outer = [layout.shape[axis] * stride] * axis
    return layout._replace(strides=(*outer, stride, *layout.strides[axis + 1 :]))


def _number(name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ShapeError(f"{name} is {text!r}; it must be a number, such as 1e-5 or 0.125") from None


def _stride(name: str, text: str, least: int) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) < least:
        raise ShapeError(
            f"{name} is {text!r}; it must be a whole number of elements, from a token's {least} up"
        )
    return int(text)


def _packing(name: str, text: str, own: Quantized) -> Quantized:
    packing = quantized_named(text)
    if (packing.format, packing.shape) != (own.format, own.shape):
        raise ShapeError(f"{name} is {text!r}; the row's weights are {own.format} {own.shape}")
    return packing
