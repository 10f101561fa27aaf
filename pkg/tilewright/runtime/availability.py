"""Whether kernels can run here, and loading them ahead of their first call."""

from __future__ import annotations

from tilewright.errors import Error
from tilewright.runtime import library
from tilewright.runtime.cuda.device import device_count, get_device


def _is_usable(device: int) -> bool:
    try:
        return bool(library.shipped().variants_on(get_device(device)))
    except Error:
        return False


def is_available() -> bool:
    """Whether this wheel runs on some GPU here. If not, `python -m tilewright info` says why."""
    try:
        return any(map(_is_usable, range(device_count())))
    except Error:
        return False


def tma_available(device: int = 0) -> bool:
    """Whether that GPU exists and has a Tensor Memory Accelerator, as Hopper and all later ones do."""
    try:
        return get_device(device).gpu.capability >= (9, 0)
    except Error:
        return False


def preload(device: int = 0) -> None:
    """Checks and loads every kernel for that GPU now. Loading one later may wait for running kernels."""
    target = get_device(device)
    for variant in library.shipped().variants_on(target).values():
        if variant.kernel.shared_bytes <= target.gpu.shared_bytes:
            variant.load(target)
