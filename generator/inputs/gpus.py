"""GPUS=: descriptions of more GPUs, from a file or from this machine's devices."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from generator import BuildError
from generator.inputs import tables
from tilewright.cli.describe import local_gpus
from tilewright.hardware import (
    ARCHS,
    FAMILIES,
    GPUS,
    KIB,
    MIB,
    MMA_SYNC,
    Arch,
    Gpu,
    capability_of,
    closest_gpu,
)

THIS_MACHINE = "device"

# Wide enough for any GPU, and narrow enough to catch a figure in the wrong unit.
_RANGES = {
    "sms": (1, 1024),
    "shared_kib": (99, 1024),
    "l2_mib": (0.25, 4096),
    "clock_ghz": (0.1, 10),
    "tensor_tflops": (0.1, 100_000),
    "dram_gb_per_s": (10, 100_000),
}
_WHOLE = ("sms", "shared_kib")
# Format 1 takes any figure for their shared memory. A call skips the kernels that the device cannot hold.
_ANY_SHARED = ((10, 3), (12, 1))
_REQUIRED = ("name", "capability", *_RANGES)
_KEYS = (*_REQUIRED, "product", "family", "target")


def read(source: str) -> list[Gpu]:
    if source == THIS_MACHINE:
        described = {table["product"]: table for table in local_gpus()}
    else:
        described = tables.read(Path(source).expanduser(), "gpu", _KEYS) if source else {}
    gpus: list[Gpu] = []
    for place, table in described.items():
        try:
            gpus.append(_gpu(table, gpus))
        except BuildError as error:
            raise BuildError(f"{place}: {error}") from None
    return gpus


def _gpu(table: dict[str, Any], earlier: list[Gpu]) -> Gpu:
    if missing := [key for key in _REQUIRED if key not in table]:
        raise BuildError(f"it lacks {', '.join(missing)}")
    name = _text(table, "name", r"[\w.-]+", 'one word, such as "b300"').lower()
    if name in (gpu.name for gpu in earlier):
        raise BuildError(f"name is {name!r}, which an earlier GPU has")
    major, minor = map(int, _text(table, "capability", r"\d\d?\.\d", 'such as "10.3"').split("."))
    if major < 8:
        raise BuildError(f"capability is {major}.{minor}; the kernels need 8.0 or newer")
    for key, (least, most) in _RANGES.items():
        kinds = (int,) if key in _WHOLE else (int, float)
        if type(table[key]) not in kinds or not least <= table[key] <= most:
            whole = "whole " if key in _WHOLE else ""
            raise BuildError(f"{key} is {table[key]!r}; it must be a {whole}number from {least} to {most}")

    for known in (gpu for gpu in GPUS.values() if gpu.capability not in _ANY_SHARED):
        if known.capability == (major, minor) and table["shared_kib"] * KIB > known.shared_bytes:
            raise BuildError(
                f"shared_kib is {table['shared_kib']}; a block can have {known.shared_bytes // KIB} at "
                f"compute capability {major}.{minor}. Data sheets give a whole SM's"
            )

    family = _family(table, major)
    target = _target(table, (major, minor), family)
    families = {arch.name: arch.family for arch in ARCHS.values()} | {g.target: g.family for g in earlier}
    if families.get(target, family) != family:
        raise BuildError(f"family is {family}, but {target} is built as {families[target]}")

    product, sms, clock = str(table.get("product", name)), table["sms"], table["clock_ghz"] * 1e9
    similar = closest_gpu(product, (major, minor))
    return Gpu(
        name=name,
        product=product,
        capability=(major, minor),
        target=target,
        family=family,
        sms=sms,
        shared_bytes=table["shared_kib"] * KIB,
        l2_bytes=round(table["l2_mib"] * MIB),
        clock=clock,
        tensor_flops_per_clock=max(round(table["tensor_tflops"] * 1e12 / sms / clock), 1),
        fma_flops_per_clock=similar.fma_flops_per_clock,
        dram_bandwidth=table["dram_gb_per_s"] * 1e9,
        l2_bytes_per_clock=round(similar.l2_bytes_per_clock * sms / similar.sms),
    )


def _text(table: dict[str, Any], key: str, pattern: str, rule: str) -> str:
    if not re.fullmatch(pattern, text := str(table[key])):
        raise BuildError(f"{key} is {table[key]!r}; it must be {rule}")
    return text


def _family(table: dict[str, Any], major: int) -> str:
    # Every GPU has mma.sync. Of a major that we have never seen, only the user can know more.
    choices = dict.fromkeys([FAMILIES[major], MMA_SYNC] if major in FAMILIES else FAMILIES.values())
    if "family" not in table and major in FAMILIES:
        return FAMILIES[major]
    rule = f"{' or '.join(choices)} for compute capability {major}.x"
    return _text({"family": None} | table, "family", "|".join(choices), rule)


def _target(table: dict[str, Any], capability: tuple[int, int], family: str) -> str:
    major, minor = capability
    if "target" not in table:
        shipped = (arch.name for arch in ARCHS.values() if arch.capability == capability)
        return next(shipped, f"sm_{major}{minor}{'a' if major >= 9 else ''}")
    target = _text(table, "target", r"sm_\d{2,3}[af]?", 'an architecture, such as "sm_103a"')
    if not Arch(target, capability_of(target), family, 0).runs_on(capability):
        raise BuildError(
            f"target is {target}, whose kernels do not run on compute capability {major}.{minor}"
        )
    if major >= 9 and target[-1].isdigit():
        raise BuildError(f"target is {target}, which lacks instructions that the kernels use: try {target}a")
    return target
