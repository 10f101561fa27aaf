"""What `patch` did."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass
class Report:
    """By the name of each module: the op that now runs it, or why PyTorch still does."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join([*_section("Replaced", self.replaced), *_section("Left", self.left)])


def _section(title: str, modules: dict[str, str]) -> list[str]:
    """Layers that differ only in their number share a line."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, remark in modules.items():
        groups.setdefault((_INDEX.sub("*", name), remark), []).append(name)
    return [f"{title} {len(modules)} module{'s' * (len(modules) != 1)}"] + [
        f"  {f'{pattern} ({len(names)})' if len(names) > 1 else names[0] or 'the model'}: {remark}"
        for (pattern, remark), names in groups.items()
    ]
