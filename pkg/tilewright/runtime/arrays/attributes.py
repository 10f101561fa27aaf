"""Reads a repeat call whose arrays are all from a torch that lacks the exchange API, as reader.c would."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.runtime.arrays import foreign


class Reading(NamedTuple):
    signature: tuple[object, ...]
    addresses: bytes


def read_call(arrays: tuple[Any, ...]) -> Reading | None:
    signature: list[object] = []
    addresses = []
    for array in arrays:
        if array is None:
            signature.append(None)
            addresses.append(0)
            continue
        if not foreign.is_torch(array):
            return None
        try:
            address, strides = array.data_ptr(), array.stride()
        except RuntimeError:
            # The slow path meets it again, and explains it.
            return None
        low_bits = address % WIDEST_ALIGNMENT if address else None
        signature.append((array.dtype, array.shape, strides, array.device, low_bits, array.is_neg()))
        addresses.append(address)
    return Reading(tuple(signature), struct.pack(f"{len(addresses)}Q", *addresses))
