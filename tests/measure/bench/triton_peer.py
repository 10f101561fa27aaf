"""Runs the benchmark's Triton matmul in Triton's own environment, over more than one band of tiles."""

import importlib
import itertools
import sys

import numpy as np

from emulator.calibration.device import DeviceArray
from tests.support.paths import ROOT

if __name__ == "__main__":
    # By itself: this environment lacks what the rest of the package needs.
    sys.path.append(str(ROOT / "pkg/tilewright/measure/peers"))
    peer = importlib.import_module("_triton_matmul")
    random = np.random.default_rng(0)
    tilings = dict.fromkeys(itertools.chain(*peer.TILINGS.values()))
    if sys.argv[1] == "two":
        tilings = peer.tilings_for(4096)[0], peer.tilings_for(128)[0]
    for tiling, layout in zip(tilings, itertools.cycle(["nt", "tn"])):
        m, n, k = (136, 264, 72) if tiling.tile_n > 128 else (9 * tiling.tile_m + 8, 72, 136)
        a, b = (random.integers(-3, 4, shape).astype("float16") for shape in ((2, m, k), (2, k, n)))
        stored = [x.swapaxes(1, 2) if mark == "t" else x for x, mark in zip((a, b), layout, strict=True)]
        arrays = [DeviceArray.from_numpy(x) for x in (*stored, np.full((2, m, n), np.nan, "float16"))]
        peer.prepare(*arrays, layout, 2, tiling)()
        print("exact" if np.array_equal(arrays[2].numpy(), a.astype("float32") @ b) else "wrong")
