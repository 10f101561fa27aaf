"""The variants of tw.rms_norm."""

from tilewright.ops.rms_norm.kernel import RmsNorm

SPACE = RmsNorm.space()
