"""Triton's and CUTLASS's kernels, whose right results show that the emulator is right."""
