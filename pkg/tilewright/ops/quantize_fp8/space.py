"""The one variant of tw.quantize_fp8."""

from tilewright.core.space import Space
from tilewright.gemm.fp8.quantize import Quantize

SPACE = Space(lambda arch: (), lambda arch: [(Quantize(arch),)])
