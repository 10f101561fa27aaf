"""The emulator's Python side. See docs/internals/emulator.md."""
