from collections.abc import Callable
from contextlib import AbstractContextManager

class Allocation:
    """An array's memory. It is freed on the legacy stream when it is dropped."""

    address: int

    def record_stream(self, stream: int, keeper: object, /) -> None:
        """The free will wait for the work that this stream holds by then. `keeper` keeps its handle valid."""

class Resources:
    """What Tilewright holds on one GPU. An interrupt at any point leaks none of it.

    Streams are given by their handles. No method needs a current context, and none changes it.
    """

    def __init__(self, device: int, driver_calls: int, check: Callable[[int, str], None], /) -> None:
        """`driver_calls` is the address of a tw_driver_calls, and `check` raises the error for a status."""

    def current(self) -> AbstractContextManager[None]:
        """Makes the device current, and lets the thread load and allocate while any graph is captured."""

    def allocate(self, nbytes: int, stream: int, pooled: bool = True, /) -> Allocation:
        """From our own pool, which keeps freed memory for the next call, or else from the device's."""

    def workspace(self, nbytes: int, stream: int, /) -> AbstractContextManager[int]:
        """The address of memory from our pool, for the work that the block queues on that stream."""

    def has_stream(self, stream: int, /) -> bool:
        """False if the stream is another device's."""

    def is_capturing(self, stream: int, /) -> bool:
        """Also true of the legacy stream while a stream that it synchronises with is captured."""

    def order(self, first: int, then: int, /) -> None:
        """Makes later work on one stream wait for the work now on another."""

    def lend(self, arrays: object, stream: int, /) -> None:
        """Holds `arrays` until the stream has done its present work, or the graph that it records is gone.

        Call it directly from a `finally`, where no interrupt can come before it.
        """

    def lend_to_graph(self, arrays: object, stream: int, /) -> None:
        """As `lend`, but holds nothing unless the stream is being captured."""

    def order_after_loans(self, then: int, /) -> None:
        """Makes a stream wait for all the work that has arrays on loan."""

    def synchronize(self) -> None:
        """Waits for all work on the device, and lets go of what it had on loan."""
