"""The template library's two waits for TMA stores, with their pending counts."""

import re

import numpy as np
import pytest

from emulator.api import Fault, TensorMap, compile_cuda, run
from generator.compile.render import TEMPLATES

WAITS = {"tma_store_wait": "wait_group", "tma_store_wait_read": "wait_group.read"}
TWO_STORES_THEN_REUSE = """
using namespace tw;
struct alignas(128) Row { int values[32]; };

extern "C" __global__ void kernel(const __grid_constant__ TensorMap map, int reused) {
  __shared__ Row rows[2];
  const auto store = [&](int buffer, int row) {
    rows[buffer].values[threadIdx.x] = row + 1;
    fence_proxy_async();
    __syncthreads();
    if (threadIdx.x == 0) tma_store(&rows[buffer], map, {0, row, 0, 0});
    tma_store_commit();
  };
  store(0, 0);
  store(1, 1);
  WAIT<1>();
  __syncthreads();
  store(reused, 2);
  WAIT<0>();
}
"""


def compiled(wait):
    headers = (TEMPLATES / f"include/{name}.cuh" for name in ("prelude", "cluster", "barrier", "l2", "tma"))
    library = re.sub(r"#(include|pragma once).*", "", "".join(header.read_text() for header in headers))
    return compile_cuda(library + TWO_STORES_THEN_REUSE.replace("WAIT", wait))


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_frees_all_buffers_but_the_pending_ones(wait):
    ptx, out = compiled(wait), np.zeros((1, 1, 3, 32), np.int32)
    # The emulator takes the two waits alike.
    assert re.findall(r"cp\.async\.bulk\.(wait\S+) (\d)", ptx) == [(WAITS[wait], "1"), (WAITS[wait], "0")]
    run(ptx, TensorMap(out, (1, 1, 1, 32)), 0)
    assert (out == np.arange(1, 4)[:, None]).all()
    with pytest.raises(Fault, match="buffer is reused early"):
        run(ptx, TensorMap(out, (1, 1, 1, 32)), 1)
