"""A call as XLA sees it: its buffers, and an archive with its plan and kernels. See native/xla.c."""

from __future__ import annotations

import ctypes
import zlib
from dataclasses import dataclass, field
from typing import Any

import jax

from tilewright.core.call import OpSpec
from tilewright.core.layout import Layout
from tilewright.dtypes import UINT8, as_dtype
from tilewright.errors import UnsupportedError
from tilewright.runtime import library
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime.archive import SOURCES, Archive, SlotSource
from tilewright.runtime.arrays.ndarrays import numpy_dtype
from tilewright.runtime.cuda.device import get_device

Array = Any
Arrays = dict[str, Array]  # by operand, those that are given

# An executable that was saved with another release's structs finds no handler, and so is never misread.
_STRUCTS = b"".join((SOURCES / name).read_bytes() for name in ("launcher.h", "sizes.h", "archive.h"))
TARGET = f"tilewright_{zlib.crc32(_STRUCTS):08x}"

for _platform, _name in (("CUDA", "tw_xla_on_gpu"), ("cpu", "tw_xla_on_host")):
    _handler = ctypes.CFUNCTYPE(None)(int(ffi.cast("uintptr_t", ffi.addressof(lib, _name))))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_handler), platform=_platform)


@dataclass(frozen=True)
class StaticCall:
    """All of a call but its arrays."""

    op: OpSpec
    options: tuple[Any, ...]  # as OpSpec.bind gives them
    # The operands that XLA is to lay out with another axis than the last one innermost, and that axis.
    innermost: tuple[tuple[str, int], ...] = ()
    # Python holds 1, 1.0 and True equal, and an op may not.
    spelling: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "spelling", repr(self.options))

    def option(self, name: str, default: Any = None) -> Any:
        return dict(zip((*self.op.options, "config"), self.options, strict=False)).get(name, default)


class _Attribute(bytes):
    def __repr__(self) -> str:
        """A jaxpr prints its attributes."""
        return f"<{len(self)} bytes>"


def launch(static: StaticCall, arrays: Arrays) -> tuple[Array, ...]:
    """Gives the op's results, and then the new values of the operands that it writes."""
    op, innermost = static.op, dict(static.innermost)
    given = [name for name in op.operands if name in arrays]
    orders = {name: _order(arrays[name].ndim, innermost.get(name, -1)) for name in given}
    layouts = {name: _layout(name, arrays[name], orders[name]) for name in given}
    call = op.call(dict.fromkeys(op.operands) | layouts, static.options)
    results, written = call.lower().results, [name for name in op.mutates if name in arrays]

    made = [*results, *(layouts[name] for name in written)]
    places = [given.index(name) if name in arrays else -1 for name in op.operands]
    places += [*range(len(given), len(given) + len(results)), len(given) + len(made)]
    archive = _empty_archive()
    workspace_bytes = archive.add(repr(op), lambda _: call, 1, [SlotSource(place) for place in places])
    buffers = [*made, *[Layout.dense(UINT8, [workspace_bytes])] * bool(workspace_bytes)]
    outputs = jax.ffi.ffi_call(
        TARGET,
        [jax.ShapeDtypeStruct(one.shape, numpy_dtype(one.dtype)) for one in buffers],
        input_layouts=list(orders.values()),
        output_layouts=[one.memory_order for one in buffers],
        input_output_aliases={given.index(name): len(results) + index for index, name in enumerate(written)},
    )(*(arrays[name] for name in given), archive=_Attribute(archive.finish()))
    return tuple(outputs[: len(made)])


def _order(ndim: int, innermost: int) -> list[int]:
    axes = list(range(ndim))
    if ndim >= -innermost:
        axes.append(axes.pop(innermost))
    return axes


def _layout(name: str, array: Array, order: list[int]) -> Layout:
    if not all(isinstance(size, int) for size in array.shape):
        raise UnsupportedError(
            f"{name} is {array.shape}; kernels are chosen by sizes, so none may be symbolic"
        )
    try:
        return Layout.dense(as_dtype(array.dtype), array.shape, order)
    except UnsupportedError as error:
        raise UnsupportedError(f"{name}: {error}") from None


def _empty_archive() -> Archive:
    """Tracing does not know where a program will run, so it plans for this process's first GPU."""
    first = jax.local_devices()[0]
    device = get_device(first.local_hardware_id if first.platform == "gpu" else 0)
    library.shipped().variants_on(device)  # which says if the wheel does not run there
    return Archive(device.gpu)
