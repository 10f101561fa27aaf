"""PyInstaller finds the hook in this folder through an entry point."""

from __future__ import annotations


def hook_folders() -> list[str]:
    return list(__path__)
