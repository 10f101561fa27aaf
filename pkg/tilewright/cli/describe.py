"""Prints this machine's GPUs as a file for `make generate GPUS=my.toml`."""

from __future__ import annotations

import argparse
import json
import re
from typing import Any

from tilewright.hardware import FAMILIES, KIB, MIB, MMA_SYNC
from tilewright.runtime._launcher import lib
from tilewright.runtime.cuda.device import Device, device_count, get_device

FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(options: argparse.Namespace) -> int:
    tables = local_gpus()
    print("# The driver does not report tensor_tflops: it is scaled from the most similar known GPU.")
    print(f"format = {FORMAT}")
    for table in tables:
        print("\n[[gpu]]", *(f"{key} = {json.dumps(value)}" for key, value in table.items()), sep="\n")
    return 0


def local_gpus() -> list[dict[str, Any]]:
    """One table for each kind of device. One that is too old, as for a display, counts only if all are."""
    devices = [get_device(ordinal) for ordinal in range(device_count())]
    usable = [device for device in devices if device.gpu.capability[0] >= min(FAMILIES)]
    tables = map(_table, usable or devices)
    return list({table["name"]: table for table in tables}.values())


def _table(device: Device) -> dict[str, Any]:
    gpu = device.gpu
    major, minor = gpu.capability
    clock = 1e3 * device.attribute(lib.CU_DEVICE_ATTRIBUTE_CLOCK_RATE) or gpu.clock
    # Memory transfers on both edges of its clock. The driver gives no clock for some integrated GPUs.
    transfers = 2e3 * device.attribute(lib.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)
    bandwidth = transfers * device.attribute(lib.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8
    return {
        "name": re.sub(r"nvidia|geforce|[^a-z0-9]", "", gpu.product.lower()) or f"gpu{device.ordinal}",
        "product": gpu.product,
        "capability": f"{major}.{minor}",
        "family": FAMILIES.get(major, MMA_SYNC),
        "sms": gpu.sms,
        "shared_kib": gpu.shared_bytes // KIB,
        "l2_mib": gpu.l2_bytes / MIB,
        "clock_ghz": round(clock / 1e9, 3),
        "tensor_tflops": round(gpu.sms * gpu.tensor_flops_per_clock * clock / 1e12, 1),
        "dram_gb_per_s": round((bandwidth or gpu.dram_bandwidth) / 1e9),
    }
