"""Plans with their cubins, as the bytes that archive.c reads. Making them takes no driver."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.core.call import Call
from tilewright.core.sizes import EXACT_SIZES, NARROWEST_RANGE, Trace
from tilewright.errors import Error, UnsupportedError
from tilewright.hardware import Gpu
from tilewright.runtime import library
from tilewright.runtime._launcher import ffi
from tilewright.runtime._repeat import resize
from tilewright.runtime.binder import FIRST_PDL_DRIVER
from tilewright.runtime.cuda.map_encoding import last_faulty_driver
from tilewright.runtime.launch_plan import LaunchPlan, make_plan
from tilewright.runtime.plan_image import PlanImage, Table, slot_forms

# The C that reads an archive.
SOURCES = Path(__file__).parent / "native"
# Every count is tried, which takes some microseconds; and a plan takes some milliseconds.
MOST_TOKENS, MOST_PLANS = 1 << 20, 4096

_pack_tokens = struct.Struct("q").pack


class SlotSource(NamedTuple):
    """A tw_array, but for what the plan says of its slot."""

    argument: int = -1
    pitch: int = 0
    width: int = 0


@dataclass
class _Range:
    """A tw_range."""

    first: int
    last: int
    workspace_bytes: int
    image: bytes
    program: bytes | None
    workspace_axes: struct.Struct | None

    def extend_to(self, tokens: int) -> bool:
        if not self.program or not (image := resize(self.image, self.program, _pack_tokens(tokens))):
            return False
        self.last = tokens
        if self.workspace_axes:
            self.workspace_bytes = max(self.workspace_bytes, self.workspace_axes.unpack_from(image)[0])
        return True


class Archive:
    """A tw_archive, to which functions are added one by one."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self._library = gpu, library.shipped()
        self.kernels: dict[str, int] = {}  # their indices
        self._variants = self._library.variants(self._library.arch_for(gpu))
        self._bytes = bytearray()
        self._append(bytes(ffi.sizeof("tw_archive")))
        self._functions: list[dict[str, Any]] = []

    def add(
        self, name: str, call_with: Callable[[int], Call], most_tokens: int, sources: Sequence[SlotSource]
    ) -> int:
        """Plans the call for every token count, and gives the most workspace that any needs.

        `sources` has one for each operand and each result, and then one for the workspace.
        """
        if most_tokens > MOST_TOKENS:
            raise UnsupportedError(f"it has {most_tokens} tokens; a function takes at most {MOST_TOKENS}")
        slots = make_plan(call_with(most_tokens), self.gpu).slots[: len(sources) - 1]
        ranges = self._cover(call_with, most_tokens)
        workspace_bytes = max(one.workspace_bytes for one in ranges)
        facts = [
            *((one.name, one.written, one.span[1]) for one in slots),
            ("workspace", True, workspace_bytes),
        ]
        arrays = [
            {"name": self._text(own), "written": written, "bytes": nbytes, **source._asdict()}
            for (own, written, nbytes), source in zip(facts, sources, strict=True)
        ]
        self._functions.append(
            {
                "name": self._text(name),
                "most_tokens": most_tokens,
                "arrays": self._table("tw_array[]", arrays),
                "ranges": self._pack(ranges),
            }
        )
        return workspace_bytes

    def finish(self) -> bytes:
        """Reads the cubins. Its length is a whole number of 64-bit words."""
        kernels = [self._kernel(self._variants[name]) for name in self.kernels]
        header = {
            "product": self._text(self.gpu.product),
            "major": self.gpu.capability[0],
            "minor": self.gpu.capability[1],
            "sms": self.gpu.sms,
            "oldest_driver": 1000 * self._library.cuda_major,
            "first_pdl_driver": FIRST_PDL_DRIVER,
            "last_faulty_driver": last_faulty_driver(self.gpu),
            "kernels": self._table("tw_kernel[]", kernels),
            "functions": self._table("tw_function[]", self._functions),
        }
        self._bytes[: ffi.sizeof("tw_archive")] = ffi.buffer(ffi.new("tw_archive*", header))
        return bytes(self._bytes)

    def _cover(self, call_with: Callable[[int], Call], most_tokens: int) -> list[_Range]:
        ranges: list[_Range] = []
        for tokens in range(1, most_tokens + 1):
            # Plans take turns within a range where the count sets an alignment, as in a transposed A.
            if any(one.extend_to(tokens) for one in ranges[: -NARROWEST_RANGE - 1 : -1]):
                continue
            if len(ranges) == MOST_PLANS:
                raise UnsupportedError(
                    f"it needs more than {MOST_PLANS} plans; give it under {tokens} tokens"
                )
            try:
                plan = self._plan(call_with, tokens)
            except Error as error:
                raise type(error)(f"with {tokens} token(s), {error}") from None
            indices = [self.kernels.setdefault(one.cubin, len(self.kernels)) for one in plan.launches]
            image = PlanImage(plan, [ffi.cast("CUkernel", index) for index in indices], True, False)
            axes = slot_forms(plan.slots)[-1].axes if plan.workspace_bytes else None
            program = image.program()
            ranges.append(_Range(tokens, tokens, int(plan.workspace_bytes), bytes(image), program, axes))
        return ranges

    def _plan(self, call_with: Callable[[int], Call], tokens: int) -> LaunchPlan:
        """As plan_for_range, but the program's one input is the count, from which it works out the shapes."""
        if tokens > EXACT_SIZES:
            with contextlib.suppress(Exception):
                trace = Trace([tokens], [0])
                return make_plan(trace.record(call_with, trace.inputs[0]), self.gpu, trace)
        return make_plan(call_with(tokens), self.gpu)

    def _pack(self, ranges: list[_Range]) -> Table:
        bases: dict[tuple[int, int], tuple[Table, array[int]]] = {}
        packed = []
        for one in ranges:
            words = array("Q", one.image + (one.program or b""))
            kind = len(one.image), len(words)
            table, base = bases.get(kind, ((0, 0), array("Q")))
            changes = [
                (index, new) for index, (new, old) in enumerate(zip(words, base, strict=False)) if new != old
            ]
            if not base or 4 * len(changes) > len(words):
                table, changes = (self._append(words.tobytes()), len(words)), []
                bases[kind] = table, words
            packed.append(
                {
                    "first": one.first,
                    "last": one.last,
                    "workspace_bytes": one.workspace_bytes,
                    "words": table,
                    "changes": self._table("tw_change[]", changes),
                    "program": len(one.image) if one.program else 0,
                }
            )
        return self._table("tw_range[]", packed)

    def _kernel(self, variant: library.Variant) -> dict[str, Any]:
        cubin, digest = _cubin_of(variant)
        return {
            "name": self._text(variant.kernel.name),
            "cubin": self._append(cubin),
            "shared_bytes": variant.kernel.shared_bytes,
            "digest": list(digest),
        }

    def _text(self, text: str) -> int:
        return self._append(text.encode() + b"\0")

    def _table(self, c_type: str, items: list[Any]) -> Table:
        return self._append(ffi.buffer(ffi.new(c_type, items))), len(items)

    def _append(self, data: Any) -> int:
        start = len(self._bytes)
        self._bytes += data
        self._bytes += bytes(-len(data) % 8)
        return start


@functools.lru_cache(maxsize=64)
def _cubin_of(variant: library.Variant) -> tuple[bytes, bytes]:
    """With its digest. JAX makes an archive for each call, and most share their kernels."""
    cubin = variant.read()
    return cubin, hashlib.sha256(cubin).digest()
