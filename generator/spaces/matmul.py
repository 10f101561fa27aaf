"""The matmul variants that the tuner chooses from."""

from __future__ import annotations

from generator.spaces import Space, _wgmma

SPACE = Space(_wgmma.matmul_candidates, _wgmma.matmul_floor)
