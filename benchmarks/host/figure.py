from __future__ import annotations

from typing import NamedTuple


class Figure(NamedTuple):
    subject: str
    value: str
    target: str = ""
    met: bool | None = None  # None where `target` is only for comparison

    def __str__(self) -> str:
        verdict = self.target if self.met is None else f"{'met' if self.met else 'MISSED'}: {self.target}"
        return f"{self.subject:<63} {self.value:<25} {verdict}".rstrip()


def against_a_tenth(subject: str, ours: float, tritons: float, unit: str) -> Figure:
    return Figure(
        subject, f"{ours:.3g} {unit}, 1/{tritons / ours:.0f}", "a tenth of Triton", ours <= tritons / 10
    )
