"""tw.Tensor: a strided view of device memory, which is also how the runtime sees anyone else's array."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any, NoReturn

from tilewright.core.hints import StreamLike
from tilewright.core.layout import Layout, alignment_of
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.runtime import _capsules
from tilewright.runtime._resources import Allocation
from tilewright.runtime.arrays import indexing
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import Device, get_device
from tilewright.runtime.eager import eager

if TYPE_CHECKING:
    from tilewright.runtime.arrays.ndarrays import Array

DLPACK_CUDA = 2


@eager
class Tensor:
    """An array on a GPU, for programs without a framework. Make one with `asarray`, `empty` or `zeros`.

    It has views, by NumPy's basic indexing, `transpose` and `reshape`, but no operators. Frameworks share its
    memory through DLPack or `__cuda_array_interface__`, as in `torch.from_dlpack(tensor)`.

    Example:
        >>> x = tw.asarray([[1, 2, 3], [4, 5, 6]], "int32")
        >>> x[:, 1:].T.numpy().tolist()
        [[2, 5], [3, 6]]
    """

    __slots__ = ("__weakref__", "_address", "_device", "_layout", "_owner", "_read_only", "_record")
    _address: int
    _layout: Layout
    _device: int
    _owner: object
    _read_only: bool
    _record: bytes  # for reader.c: the address, then the signature, which is all that a plan depends on

    def __init__(self, *_: object) -> None:
        raise ShapeError("make a tw.Tensor with tw.asarray, tw.empty or tw.zeros")

    @classmethod
    def _over(
        cls, address: int, layout: Layout, device: int, owner: object, read_only: bool = False
    ) -> Tensor:
        self = object.__new__(cls)
        self._address, self._device, self._owner, self._read_only = address, device, owner, read_only
        self._layout = Layout(layout.dtype, layout.shape, layout.strides, alignment_of(address))
        facts = (id(layout.dtype), device, self._layout.alignment, read_only, self._is_ours)
        words = (*facts, len(layout.shape), *layout.shape, *layout.strides)
        self._record = struct.pack(f"Q{len(words)}q", address, *words)
        return self

    @property
    def _is_ours(self) -> bool:
        return isinstance(self._owner, Allocation)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in elements."""
        return self._layout.strides

    @property
    def ndim(self) -> int:
        """How many axes it has."""
        return len(self._layout.shape)

    @property
    def dtype(self) -> str:
        """The name of its element type, such as "bfloat16"."""
        return self._layout.dtype.name

    @property
    def device(self) -> int:
        """The number of its GPU."""
        return self._device

    def __repr__(self) -> str:
        return f"tw.Tensor({self._layout}, on device {self._device})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tw.Tensor without axes has no length")
        return self.shape[0]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tw.Tensor cannot be pickled or copied: go through .numpy()")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a tw.Tensor is on a GPU: .numpy() copies it to the host")

    def _view(self, layout: Layout, byte_offset: int = 0) -> Tensor:
        return Tensor._over(self._address + byte_offset, layout, self._device, self._owner, self._read_only)

    def __getitem__(self, index: object) -> Tensor:
        """A view, by NumPy's basic indexing: integers, slices, None and `...`."""
        return self._view(*indexing.select(self._layout, index))

    def transpose(self, *axes: Any) -> Tensor:
        """A view with the axes in the given order, or reversed if none is given, as in NumPy."""
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        order = [axis + self.ndim if axis < 0 else axis for axis in given or reversed(range(self.ndim))]
        if sorted(order) != list(range(self.ndim)):
            raise ShapeError(f"axes {given} are not an order of the {self.ndim} axes of shape {self.shape}")
        return self._view(self._layout.permuted(order))

    def reshape(self, *shape: Any) -> Tensor:
        """A view with the same elements in row-major order, in another shape. One size may be -1.

        It never copies, and raises ShapeError if no strides can give that shape.
        """
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        return self._view(indexing.reshape(self._layout, given))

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
        from tilewright.runtime.arrays import ndarrays

        device, host = get_device(self._device), ndarrays.empty(self.shape, self._layout.dtype)
        streams.synchronize(device)
        if host.size:
            ndarrays.download(device, self._address, self._layout, host)
        return host

    def copy_from(self, host_array: object, *, stream: StreamLike = None) -> None:
        """Overwrites it with host data of its shape, converted to its dtype, in the order of a stream.

        `host_array` is anything that `numpy.asarray` takes, and may be changed as soon as this returns. The
        stream is by default the legacy one. A view with gaps takes one copy for each run of its elements.
        """
        from tilewright.runtime.arrays import ndarrays

        device, handle = (
            get_device(self._device),
            streams.LEGACY if stream is None else streams.handle_of(stream),
        )
        if self._read_only or self._layout.may_overlap_itself():
            raise ShapeError(f"{self!r} is read-only or repeats its elements, so copy_from cannot write it")
        if handle > streams.PER_THREAD and not device.resources.has_stream(handle):
            raise streams.on_other_device(handle, device)
        if device.resources.is_capturing(handle):
            raise UnsupportedError(
                "stream is being captured, and a graph would read host_array only later: "
                "call copy_from before each replay instead"
            )
        host = ndarrays.as_host("host_array", host_array, self._layout.dtype)
        if host.shape != self.shape:
            raise ShapeError(f"host_array is {host.shape}; it must be {self.shape}, as the tensor is")
        try:
            ndarrays.overwrite(device, self._address, self._layout, host, handle)
        finally:
            if handle > streams.LEGACY or not self._is_ours:
                device.resources.lend(self, handle)

    def _hand_to(self, consumer: int) -> None:
        """The consumer's stream waits for our writes, and the memory's release waits for that stream."""
        device = get_device(self._device)
        streams.order_after_our_work(device, consumer)
        keeper = streams.of_frameworks(device).get(consumer) if consumer > streams.PER_THREAD else None
        if keeper is not None and isinstance(self._owner, Allocation):
            self._owner.record_stream(consumer, keeper)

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
        if stream != streams.NO_SYNC:
            self._hand_to(streams.handle_of(stream or streams.LEGACY))
        element = (self._layout.dtype.dlpack_code, 8 * self._layout.dtype.size)
        axes = self.shape + self.strides
        return _capsules.export(self, self._address, self._device, *element, axes, versioned, self._read_only)

    @property
    @eager
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._layout.dtype.typestr is None:
            raise AttributeError(f"__cuda_array_interface__ has no {self.dtype}: use DLPack")
        # torch ignores the stream that is named here, and reads on its current one.
        for consumer in {streams.LEGACY, *streams.of_frameworks(get_device(self._device))}:
            self._hand_to(consumer)
        return {
            "version": 3,
            "data": (self._address if self._layout.size else 0, self._read_only),
            "typestr": self._layout.dtype.typestr,
            "shape": self.shape,
            "strides": self._layout.byte_strides,
            "stream": streams.LEGACY,
        }


def allocate(layout: Layout, device: Device, stream: int, pooled: bool = True) -> Tensor:
    """In stream order. `layout` has no gaps.

    Our pool's release threshold counts the memory in use too, so arrays that may last, such as weights, are
    not `pooled`.
    """
    if (nbytes := layout.size * layout.dtype.size) >= 1 << 63:
        raise ShapeError(f"the result needs {nbytes} bytes, more than any GPU can address")
    if stream <= streams.LEGACY and device.resources.is_capturing(stream):
        raise UnsupportedError(
            "the capture of a blocking stream bars the default stream: make arrays before the capture"
        )
    memory = device.resources.allocate(nbytes, stream, pooled)
    return Tensor._over(memory.address, layout, device.ordinal, memory)


def ready(tensor: Tensor) -> Tensor:
    """Waits for the legacy stream, on which it was allocated and filled."""
    get_device(tensor.device).call("cuStreamSynchronize", streams.as_c(streams.LEGACY))
    return tensor
