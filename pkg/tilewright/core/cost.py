"""What the cost models share."""

from __future__ import annotations

SHARED_BYTES_PER_CLOCK = 128
SCHEDULERS = 4  # of an SM, each with its own tensor core


def overlapped(first: float, second: float, third: float = 0, fourth: float = 0) -> float:
    """The time of things that run side by side: the longest, and a little more as others come near it."""
    return float((first**6 + second**6 + third**6 + fourth**6) ** (1 / 6))
