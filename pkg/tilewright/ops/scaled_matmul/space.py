"""The fp8 matmul variants that the tuner chooses from."""

from __future__ import annotations

from tilewright.core.space import Space
from tilewright.gemm import space_mma_sync, space_tcgen05, space_wgmma

SPACE = Space.by_family(
    everywhere=Space(space_mma_sync.scaled_candidates, space_mma_sync.scaled_baseline),
    wgmma=Space(space_wgmma.scaled_candidates, space_wgmma.scaled_baseline),
    tcgen05=Space(space_tcgen05.scaled_candidates, space_tcgen05.scaled_baseline),
)
