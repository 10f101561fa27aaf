"""In Triton's environment: compiles a matmul for each geometry on standard input, into the given folder."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from emulator.calibration.device import DeviceArray
from emulator.calibration.triton_matmul import describe, tma_matmul

SIDE = 4096


# The leanest loop that still takes any shape: rows past the edge wrap around, so only K needs a mask.
@triton.jit  # type: ignore[untyped-decorator]
def pointer_matmul(  # type: ignore[no-untyped-def]
    a,
    b,
    out,
    m,
    n,
    k,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
    transpose_a: tl.constexpr,
    transpose_b: tl.constexpr,
    accumulator: tl.constexpr,
):
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)[:, None]
    cols = tl.program_id(1) * tile_n + tl.arange(0, tile_n)[None, :]
    across, down = tl.arange(0, tile_k)[None, :], tl.arange(0, tile_k)[:, None]
    left = a + (across * m + rows % m if transpose_a else rows % m * k + across)
    right = b + (cols % n * k + down if transpose_b else down * n + cols % n)
    total = tl.zeros((tile_m, tile_n), accumulator)
    for step in range(0, k, tile_k):
        a_tile, b_tile = tl.load(left, across < k - step, 0.0), tl.load(right, down < k - step, 0.0)
        total = tl.dot(a_tile, b_tile, total, out_dtype=accumulator)
        left += tile_k * m if transpose_a else tile_k
        right += tile_k if transpose_b else tile_k * n
    tl.store(out + rows * n + cols, total, (rows < m) & (cols < n))


def compile_matmul(
    array: Any, tile: list[int], warps: int, stages: int, layout: str, tma: bool, fp16_accumulate: bool
) -> bytes:
    tile_m, tile_n, tile_k = tile
    transpose_a, transpose_b = (mark == "t" for mark in layout)
    kernel, operands = pointer_matmul, [array, array, array, SIDE, SIDE]
    if tma:
        boxes = (tile_m, tile_k, transpose_a), (tile_k, tile_n, transpose_b), (tile_m, tile_n, False)
        kernel, operands = tma_matmul, [describe(array, *box) for box in boxes]
    constants = (*tile, transpose_a, transpose_b, tl.float16 if fp16_accumulate else tl.float32)
    compiled = kernel.warmup(*operands, SIDE, *constants, grid=(1,), num_warps=warps, num_stages=stages)
    return bytes(compiled.asm["cubin"])


def main() -> None:
    array = DeviceArray((SIDE, SIDE), "float16")
    for index, geometry in enumerate(json.load(sys.stdin)):
        Path(sys.argv[1], f"{index}.cubin").write_bytes(compile_matmul(array, **geometry))


if __name__ == "__main__":
    main()
