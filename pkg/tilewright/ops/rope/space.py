"""The variants of tw.rope."""

from tilewright.ops.rope.kernel import Rope

SPACE = Rope.space()
