"""Release 0.1's example programs import from here, before anything has installed tilewright.aliases."""

from tilewright.runtime.cuda.device import Device, device_count, get_device

__all__ = ["Device", "device_count", "get_device"]
