"""make bench-host: prints each figure beside its peer's and its target, and fails if one is missed."""

from __future__ import annotations

import argparse
import sys

from benchmarks.host import (
    activations,
    balance,
    calls,
    cliffs,
    experts,
    fp8,
    gated,
    loops,
    planning,
    prefetch,
    quantized,
    startup,
    tails,
)

PARTS = {
    "hopper": loops.on_hopper,
    "blackwell": loops.on_blackwell,
    "loops": loops.against_triton,
    "activations": activations.figures,
    "tails": tails.figures,
    "gated": gated.figures,
    "fp8": fp8.figures,
    "quantized": quantized.loops,
    "4-bit": quantized.speeds,
    "prefetch": prefetch.figures,
    "experts": experts.figures,
    "cliffs": cliffs.figures,
    "balance": balance.prefill,
    "room": balance.decode,
    "calls": calls.figures,
    "planning": planning.figures,
    "startup": startup.figures,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    missed = 0
    for part in map(PARTS.__getitem__, parser.parse_args().only):
        print(f"\n{part.__doc__}", flush=True)
        for figure in part():
            print(f"  {figure}", flush=True)
            missed += figure.met is False
    print(f"\n{missed} target(s) missed")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
