"""The fp8 matmul variants that the tuner chooses from."""

from __future__ import annotations

from generator.spaces import Space, _wgmma

SPACE = Space(_wgmma.scaled_candidates, _wgmma.scaled_floor)
