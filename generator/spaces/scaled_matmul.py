"""The fp8 matmul variants that the tuner chooses from."""

from __future__ import annotations

from generator.spaces import Space, _sync, _tcgen05, _wgmma

SPACE = Space.by_family(
    everywhere=Space(_sync.scaled_candidates, _sync.scaled_floor),
    wgmma=Space(_wgmma.scaled_candidates, _wgmma.scaled_floor),
    tcgen05=Space(_tcgen05.scaled_candidates, _tcgen05.scaled_floor),
)
