"""Tuned CUDA kernels, compiled ahead of time. Importing this never touches the driver."""

from tilewright.config import Config
from tilewright.errors import DriverError, Error, PerformanceWarning, ShapeError, UnsupportedError
from tilewright.ops.add import add
from tilewright.ops.attention import attention
from tilewright.ops.attention.varlen import varlen_attention
from tilewright.ops.conv2d import conv2d
from tilewright.ops.gated_linear import gated_linear
from tilewright.ops.grouped_matmul import grouped_matmul
from tilewright.ops.grouped_matmul.moe import moe
from tilewright.ops.matmul import linear, matmul
from tilewright.ops.quantize_fp8 import quantize_fp8
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.rms_norm import rms_norm
from tilewright.ops.rope import rope
from tilewright.ops.scaled_matmul import scaled_matmul
from tilewright.ops.tensor_map import TensorMap
from tilewright.ops.topk_routing import topk_routing
from tilewright.ops.write_kv_cache import write_kv_cache
from tilewright.runtime.arrays.creation import asarray, empty, zeros
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.availability import is_available, preload, tma_available
from tilewright.runtime.plan import plan

# The release. A wheel's version adds a hash of its kernels, which `python -m tilewright info` shows.
__version__ = "0.2.0"

__all__ = [
    "Config",
    "DriverError",
    "Error",
    "PerformanceWarning",
    "QuantizedWeight",
    "ShapeError",
    "Tensor",
    "TensorMap",
    "UnsupportedError",
    "add",
    "asarray",
    "attention",
    "conv2d",
    "empty",
    "gated_linear",
    "grouped_matmul",
    "is_available",
    "linear",
    "matmul",
    "moe",
    "plan",
    "preload",
    "quantize_fp8",
    "rms_norm",
    "rope",
    "scaled_matmul",
    "tma_available",
    "topk_routing",
    "varlen_attention",
    "write_kv_cache",
    "zeros",
]
