"""Runs the benchmark's Triton matmul in Triton's own environment, over more than one band of tiles."""

import numpy as np

from emulator.calibration.device import DeviceArray
from tilewright.measure.peers._triton_matmul import prepare

if __name__ == "__main__":
    random = np.random.default_rng(0)
    for layout, wide, (m, n, k) in (("nt", True, (136, 264, 72)), ("tn", False, (584, 72, 136))):
        a, b = (random.integers(-3, 4, shape).astype("float16") for shape in ((2, m, k), (2, k, n)))
        stored = [x.swapaxes(1, 2) if mark == "t" else x for x, mark in zip((a, b), layout, strict=True)]
        arrays = [DeviceArray.from_numpy(x) for x in (*stored, np.full((2, m, n), np.nan, "float16"))]
        prepare(*arrays, layout=layout, size=2, precision="strict", wide=wide)()
        print("exact" if np.array_equal(arrays[2].numpy(), a.astype("float32") @ b) else "wrong")
