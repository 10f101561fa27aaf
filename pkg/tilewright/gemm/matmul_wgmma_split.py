"""Until its last importer composes the kernel itself."""

from typing import Any

from tilewright.gemm.space import cluster_split_k
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import Arch
from tilewright.ops.matmul.kernel import Matmul


def SplitWgmmaMatmul(arch: Arch, *choices: Any) -> Matmul:
    return Matmul(arch, Wgmma(*choices), *cluster_split_k())
