"""tw.Tensor: a strided view of device memory, which is also how the runtime sees anyone else's array."""

from __future__ import annotations

import operator
import struct
from typing import TYPE_CHECKING, Any

from tilewright.dtypes import UINT8
from tilewright.errors import ShapeError
from tilewright.runtime import _capsules, driver, streams
from tilewright.runtime._launcher import ffi
from tilewright.runtime.device import get_device
from tilewright.runtime.layout import Layout, alignment_of
from tilewright.runtime.storage import Storage

if TYPE_CHECKING:
    from tilewright.runtime.ndarrays import Array

DLPACK_CUDA = 2


class Tensor:
    """An array on a GPU. Make one with `tw.asarray`, `tw.empty` or `tw.zeros`."""

    __slots__ = ("__weakref__", "_address", "_device", "_layout", "_owner", "_read_only", "_record")
    _address: int
    _layout: Layout
    _device: int
    _owner: object
    _read_only: bool
    _record: bytes  # for reader.c: the address, then all that a plan depends on

    def __init__(self, *_: object) -> None:
        raise ShapeError("make a tw.Tensor with tw.asarray, tw.empty or tw.zeros")

    @classmethod
    def _over(
        cls, address: int, layout: Layout, device: int, owner: object, read_only: bool = False
    ) -> Tensor:
        self = object.__new__(cls)
        self._address, self._device, self._owner, self._read_only = address, device, owner, read_only
        self._layout = layout = Layout(layout.dtype, layout.shape, layout.strides, alignment_of(address))
        facts = (id(layout.dtype), device, layout.alignment, read_only, self._is_ours, len(layout.shape))
        self._record = struct.pack(
            f"Q6q{2 * len(layout.shape)}q", address, *facts, *layout.shape, *layout.strides
        )
        return self

    @property
    def _is_ours(self) -> bool:
        return isinstance(self._owner, Storage)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._layout.strides

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def dtype(self) -> str:
        return self._layout.dtype.name

    @property
    def device(self) -> int:
        return self._device

    def __repr__(self) -> str:
        return f"tw.Tensor({self._layout}, on device {self._device})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tw.Tensor without axes has no length")
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a tw.Tensor cannot be pickled or copied: go through .numpy()")

    def _view(self, layout: Layout, offset: int = 0) -> Tensor:
        address = self._address + (offset * layout.dtype.size if layout.size else 0)
        return Tensor._over(address, layout, self._device, self._owner, self._read_only)

    def __getitem__(self, index: object) -> Tensor:
        """A view, by NumPy's basic indexing: integers, slices, None and `...`."""
        return self._view(*_select(self._layout, index if isinstance(index, tuple) else (index,)))

    def transpose(self, *axes: int) -> Tensor:
        """A view with the axes in the given order, or reversed if none is given, as in NumPy."""
        order = [axis + self.ndim if axis < 0 else axis for axis in axes or reversed(range(self.ndim))]
        if sorted(order) != list(range(self.ndim)):
            raise ShapeError(f"axes {axes} are not an order of the {self.ndim} axes of shape {self.shape}")
        return self._view(self._layout.permuted(order))

    @property
    def T(self) -> Tensor:
        """All axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped."""
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def numpy(self) -> Array:
        """A copy on the host, taken once all work on the device has ended."""
        from tilewright.runtime import ndarrays

        device = get_device(self._device)
        streams.synchronize(device)
        host = ndarrays.empty(self.shape, self._layout.dtype)
        with device.current():
            _download(self, host)
        return host

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        versioned = max_version is not None and max_version[0] >= 1
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a tw.Tensor is only ever exported in place; .numpy() copies it to the host")
        if self._read_only and not versioned:
            raise BufferError("DLPack before 1.0 cannot say that an array is read-only")
        if stream != -1:
            streams.order_after_our_work(
                get_device(self._device), streams.handle_of(stream or streams.LEGACY)
            )
        dtype, axes = self._layout.dtype, self.shape + self.strides
        return _capsules.export(
            self,
            self._address,
            self._device,
            dtype.dlpack_code,
            8 * dtype.size,
            axes,
            versioned,
            self._read_only,
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._layout.dtype.typestr is None:
            raise AttributeError(f"__cuda_array_interface__ has no {self.dtype}: use DLPack")
        streams.order_after_our_work(get_device(self._device), streams.LEGACY)
        return {
            "version": 3,
            "data": (self._address if self._layout.size else 0, self._read_only),
            "typestr": self._layout.dtype.typestr,
            "shape": self.shape,
            "strides": self._layout.byte_strides,
            "stream": streams.LEGACY,
        }


def _select(layout: Layout, index: tuple[Any, ...]) -> tuple[Layout, int]:
    """The view's layout, and its offset in elements."""
    spare = len(layout.shape) - sum(item is not None and item is not Ellipsis for item in index)
    ellipses = [position for position, item in enumerate(index) if item is Ellipsis]
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(f"index {index} does not fit shape {layout.shape}")
    gap = ellipses[0] if ellipses else len(index)

    axes = iter(zip(layout.shape, layout.strides, strict=True))
    shape, strides, offset = [], [], 0
    for item in (*index[:gap], *[slice(None)] * spare, *index[gap + 1 :]):
        size, stride = (1, 0) if item is None else next(axes)
        if item is None or isinstance(item, slice):
            chosen = range(size)[item or slice(None)]
            shape.append(len(chosen))
            strides.append(stride * chosen.step)
            offset += stride * chosen.start
        elif isinstance(item, bool) or not hasattr(item, "__index__"):
            raise IndexError(f"a tw.Tensor is indexed by integers, slices, None and ..., not by {item!r}")
        elif -size <= operator.index(item) < size:
            offset += stride * (operator.index(item) % size)
        else:
            raise IndexError(f"index {item} is outside an axis of size {size}")
    return Layout(layout.dtype, tuple(shape), tuple(strides)), offset


def _download(tensor: Tensor, host: Array) -> None:
    """Copies the whole span and picks the elements out of it, unless nearly all of that would be gaps."""
    from tilewright.runtime import ndarrays

    layout = tensor._layout
    begin, end = layout.span
    if begin == end:
        return
    widest = max(
        range(tensor.ndim), key=lambda axis: abs(layout.strides[axis]) * (layout.shape[axis] > 1), default=0
    )
    if end - begin > 4 * host.nbytes and abs(layout.byte_strides[widest]) > 1 << 20:
        for position in range(layout.shape[widest]):
            index: Any = (*[slice(None)] * widest, position, ...)
            _download(tensor[index], host[index])
        return
    staged = ndarrays.empty((end - begin,), UINT8)
    driver.call("cuMemcpyDtoH_v2", ffi.from_buffer(staged), tensor._address + begin, end - begin)
    host[...] = ndarrays.view(staged.ctypes.data - begin, layout, staged)
