"""Until its last importer takes Matmul from its own module."""

from tilewright.ops.matmul.kernel import Matmul

WgmmaMatmul = Matmul
