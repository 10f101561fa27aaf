"""Runs work in a process that can be killed: a fault ends its use of the GPU, and a hang never ends."""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tilewright.errors import Error

# For anything but a kernel: starting the driver, filling gigabytes, computing a reference.
HOST_PATIENCE_SECONDS = 180.0
# A process that is killed inside a kernel lingers until the driver has torn its context down.
EXIT_SECONDS = 20.0
# What an infinite patience comes to: a pipe cannot be polled for much longer.
LONGEST_WAIT_SECONDS = 1e6


class Doing(NamedTuple):
    """Sent before each piece of work, so that whoever is to blame is known if nothing follows."""

    what: Any
    patience_seconds: float = HOST_PATIENCE_SECONDS


class Lost(NamedTuple):
    """The worker fell silent, or died."""

    doing: Doing
    hung: bool
    cause: str


def supervise(work: Callable[..., Iterator[Any]], *arguments: Any) -> Generator[Any, None, None]:
    """Yields what `work(*arguments)` does, but for each Doing; and a Lost last, unless it came to its end."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(sender, work, arguments), daemon=True)
    process.start()
    sender.close()
    doing = Doing(None)
    try:
        while receiver.poll(min(doing.patience_seconds, LONGEST_WAIT_SECONDS)):
            message = receiver.recv()
            if message is None:
                return
            if isinstance(message, Error):
                raise message
            if isinstance(message, Doing):
                doing = message
            else:
                yield message
        yield Lost(doing, True, f"no answer in {doing.patience_seconds:.0f} s")
    except EOFError:
        process.join(EXIT_SECONDS)
        yield Lost(doing, False, f"the worker ended with status {process.exitcode}")
    finally:
        process.kill()
        process.join(EXIT_SECONDS)
        receiver.close()


def _serve(sender: Connection, work: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]) -> None:
    # Ctrl-C reaches both processes, and the supervisor deals with it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        for message in work(*arguments):
            sender.send(message)
        sender.send(None)
    except Error as error:
        sender.send(Error(str(error)))
