"""The one variant of tw.quantize_fp8."""

from tilewright.core.space import Space
from tilewright.ops.quantize_fp8.kernel import Quantize

SPACE = Space(lambda arch: (), lambda arch: [(Quantize(arch),)])
