"""Cases that reach every main loop of a decode kernel for quantised weights. An op's own reach only some."""

import itertools

from tilewright.gemm.quantized.decode import QuantizedMmaSync
from tilewright.ops.gated_linear.samples import GatedLinearRow
from tilewright.ops.grouped_matmul.samples import GroupedMatmulRow
from tilewright.ops.matmul.samples import MatmulRow

# Each has two loops: for up to 16 rows of x, and for more.
DECODERS = (("int4", 128), ("int4_zeros", 32), ("mxfp4", None), ("nvfp4", None), ("fp8", 128))
ROWS = {
    "matmul": MatmulRow,
    "gated_linear": GatedLinearRow,
    "grouped_matmul": lambda m, **cells: GroupedMatmulRow(tokens=m, experts=1, **cells),
}


def decoder_cases(variant, gpu):
    """None for any other kernel."""
    kernel = variant.kernel
    if not isinstance(getattr(kernel, "mainloop", None), QuantizedMmaSync):
        return []

    def call(m, n, k_blocks, weights, group_size):
        cells = {"dtype": kernel.dtype, "weights": weights, "group_size": group_size}
        return ROWS[kernel.op](m=m, n=n, k=k_blocks * kernel.tile_k, **cells).call()._replace(config=variant)

    return [
        # Three k-blocks are too few to split.
        *(call(m, 24, 3, *decoder) for decoder, m in itertools.product(DECODERS, (3, 19))),
        # Tiles for every block leave K whole too. It ends in the stage that then serves the epilogue.
        call(3, 2 * gpu.sms * kernel.tile_n, kernel.stages, *DECODERS[0]),
    ]
