"""Whether kernels can run here, and loading them ahead of their first call."""

from __future__ import annotations

from contextlib import suppress

from tilewright.errors import Error
from tilewright.runtime import library
from tilewright.runtime.cuda.device import device_count, get_device
from tilewright.runtime.eager import eager


@eager
def is_available() -> bool:
    """Says whether this wheel runs on some GPU here. If not, `python -m tilewright info` says why.

    This starts the driver, so a process that is forked afterwards cannot use CUDA.

    Returns:
        False if there is no driver, no GPU, or no kernel for any of the GPUs. It never raises for those.

    Example:
        >>> tw.is_available()
        True
    """
    with suppress(Error):
        for ordinal in range(device_count()):
            with suppress(Error):
                if library.shipped().variants_on(get_device(ordinal)):
                    return True
    return False


@eager
def tma_available(device: int = 0) -> bool:
    """Says whether a GPU has a Tensor Memory Accelerator (TMA), as Hopper and all later ones do.

    Args:
        device: The GPU's number.

    Returns:
        False for an older GPU, and also if there is no such GPU or no driver.

    Example:
        >>> tw.tma_available(device=99)
        False
    """
    try:
        return get_device(device).gpu.capability >= (9, 0)
    except Error:
        return False


@eager
def preload(device: int = 0) -> None:
    """Checks and loads every kernel for a GPU now.

    Otherwise a kernel is loaded by the first call that needs it, and the driver may then wait for the
    kernels that are running.

    Args:
        device: The GPU's number.

    Raises:
        ShapeError: There is no such device.
        UnsupportedError: This wheel has no kernels for that GPU.
        DriverError: There is no usable GPU, or a kernel's file is damaged.

    Example:
        >>> tw.preload(0)
    """
    target = get_device(device)
    for variant in library.shipped().variants_on(target).values():
        if variant.kernel.shared_bytes <= target.gpu.shared_bytes:
            target.load(variant)
