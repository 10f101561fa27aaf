"""The matmul variants that the tuner chooses from."""

from __future__ import annotations

from generator.spaces import Space, _sync, _tcgen05, _wgmma

SPACE = Space.by_family(
    everywhere=Space(_sync.matmul_candidates, _sync.matmul_floor),
    wgmma=Space(_wgmma.matmul_candidates, _wgmma.matmul_floor),
    tcgen05=Space(_tcgen05.matmul_candidates, _tcgen05.matmul_floor),
)
