"""The three kernels of tw.QuantizedWeight. Each takes every format, and runs once for a weight."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.core.space import Group, Space
from tilewright.gemm.dequantize import Dequantize
from tilewright.hardware import Arch
from tilewright.ops.quantized_weight.quantize import Quantize
from tilewright.ops.quantized_weight.repack import Repack


def baseline(arch: Arch) -> Iterator[Group]:
    return ((kind(arch),) for kind in (Repack, Quantize, Dequantize))


SPACE = Space(baseline, baseline)
