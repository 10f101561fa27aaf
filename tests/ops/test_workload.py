"""The default workload at full size, on emulated GPUs with all their SMs."""

import heapq
import json
import subprocess
import sys

import pytest

from emulator.api import environment
from generator import WORKLOADS
from tilewright.hardware import GPUS
from tilewright.measure import workload

ENTRIES = {entry.place: entry for entry in workload.read([WORKLOADS])}


def launch_rows(gpu, *places, **settings):
    command = [sys.executable, "-m", "tests.ops.full_size", *places]
    child = subprocess.run(command, env=environment(gpus=gpu, **settings), capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.parametrize(
    "gpu",
    [
        "h100",
        "a100",
        "b200",
        *(pytest.param(gpu, marks=pytest.mark.exhaustive) for gpu in ("l40s", "rtx5090", "thor")),
    ],
)
def test_every_row_launches_on_a_fast_kernel(gpu):
    rows = launch_rows(gpu, execute=0)
    assert [row["place"] for row in rows] == list(ENTRIES)
    for row in rows:
        entry = ENTRIES[row["place"]]
        if getattr(entry.row, "precision", "") == "fp8":
            check_fp8(row, entry, gpu)
            continue
        if getattr(entry.row, "weights", None):
            check_quantized(row, entry, gpu)
            continue
        if entry.op == "grouped_matmul":
            check_grouped(row, entry, gpu)
            continue
        if entry.op == "conv2d":
            check_conv2d(row, entry, gpu)
            continue
        assert len(row["launched"]) == len(row["templates"])
        # wgmma takes tf32 only along K, so other layouts are turned first.
        turns = (
            gpu == "h100" and getattr(entry.row, "precision", "") == "tf32" and "pack" in row["templates"][0]
        )
        first, *others = row["templates"][turns:]
        if entry.op == "attention" and entry.row.is_varlen:
            assert "prepare" in first, entry
            first, *others = others
        # Only the sum of a split K, or of split keys, may follow; nothing else is packed beforehand.
        assert len(others) <= 1 and all(
            "split_k_reduce" in other or "fixup" in other or "combine" in other for other in others
        ), entry
        if entry.op in ("rms_norm", "rope"):
            # Only the general kernel's larger block holds the widest rows.
            assert row["launched"][0].endswith(
                "general" if getattr(entry.row, "n", 0) > 8192 else "vector"
            ), entry
        if entry.op in ("add", "rms_norm", "rope", "topk_routing"):
            continue
        if entry.op == "attention":
            family = GPUS[gpu].family.replace("sync", "mma_sync")
            assert "fma" not in first and (family in first or is_decode(entry.row)), entry
            continue
        problem = entry.problems[0]
        if problem.a.dtype.name == "float32" and problem.precision == "strict":
            assert "fma" in first, entry
        elif gpu in ("b200", "thor"):
            assert "tcgen05" in first, entry
        elif gpu == "h100" and (problem.a.dtype.size < 4 or entry.row.layout == "nt" or turns):
            assert "wgmma" in first, entry
        else:
            assert "sync" in first and row["async_copy"], entry


def is_decode(row):
    return row.seq_q == (row.batch if row.is_varlen else 1)


def check_fp8(row, entry, gpu):
    family = GPUS[gpu].family.replace("sync", "mma_sync")
    products = [one for one, name in zip(row["templates"], row["launched"], strict=True) if "e4m3" in name]
    assert len(products) == len(entry.problems) and all(family in one for one in products), entry
    assert row["launched"][0].endswith("quantize") and not any("pack" in one for one in row["launched"]), (
        entry
    )


def check_quantized(row, entry, gpu):
    """Only where mma.sync is the best MMA may many rows take a copy of the weights in 16 bits."""
    if "decode" in entry.name:
        assert row["templates"][-1].endswith("/quantized.cu.j2"), entry
    else:
        assert GPUS[gpu].family in row["templates"][-1] or GPUS[gpu].family == "sync", entry
    if "decode" in entry.name or GPUS[gpu].family != "sync":
        assert not any(name.endswith("dequantize") for name in row["launched"]), entry


def check_grouped(row, entry, gpu):
    *routings, matmul = row["launched"]
    ids = entry.row.tokens * entry.row.top_k
    assert len(routings) == (ids > 32) + (ids > 4096), entry
    assert all(name.endswith("_route") for name in routings), entry
    family = GPUS[gpu].family.replace("sync", "mma_sync")
    assert row["templates"][-1].startswith(f"grouped_matmul/{family}"), entry
    assert not matmul.endswith("_ld"), entry


def check_conv2d(row, entry, gpu):
    launched = [name for name in row["launched"] if not name.endswith(("split_sum", "fixup"))]
    *packings, product = launched
    if entry.row.filter == entry.row.stride == 1:
        assert product.startswith("matmul") and row["async_copy"] and not packings, entry
    elif entry.row.filter == 7:
        assert "gather" in product and len(packings) == 1, entry
    else:
        # Patches of 48 channels fill three quarters of a box, which costs most where MMAs are slowest.
        gathers = GPUS[gpu].capability < (9, 0) or (gpu == "rtx5090" and entry.row.in_channels == 3)
        assert ("gather" if gathers else "im2col") in product and not packings, entry
        family = {"h100": "wgmma", "b200": "tcgen05", "thor": "tcgen05"}.get(gpu, "mma_sync")
        assert row["templates"][0] == f"conv2d/{family}.cu.j2", entry


def decode_rows():
    for place, entry in ENTRIES.items():
        if entry.op == "matmul" and entry.row.m <= 16 and not entry.row.weights:
            weights = entry.problems[0].b.nbytes(entry.problems[0].batches)
            marks = [pytest.mark.exhaustive] if weights > 35e6 else []
            yield pytest.param(place, weights, id=str(entry.row).replace(" ", ","), marks=marks)


def busiest_over_mean(bytes_by_block, sms):
    """Blocks start in order, each on the SM that has had least to read."""
    loads = [0] * sms
    for nbytes in bytes_by_block:
        heapq.heapreplace(loads, loads[0] + nbytes)
    return max(loads) * sms / sum(loads)


@pytest.mark.parametrize("place, weights", list(decode_rows()))
def test_decode_reads_the_weights_once_and_evenly_on_h100(place, weights):
    (row,) = launch_rows("h100", place, checks="off")
    check_read_once(row, place, weights)
    if weights > 16e6:
        ratio = busiest_over_mean(row["bytes_by_block"], GPUS["h100"].sms)
        print(f"busiest SM over the mean: {ratio:.3f}")
        assert ratio <= 1.2


@pytest.mark.parametrize("gpu", ["a100", "l40s", "rtx5090", "b200"])
def test_decode_reads_the_weights_once_on_the_other_gpus(gpu):
    small = {row.values[0]: row.values[1] for row in decode_rows() if row.values[1] < 6e6}
    for row in launch_rows(gpu, *small, checks="off"):
        check_read_once(row, row["place"], small[row["place"]])


def check_read_once(row, place, weights):
    """Beyond the weights, each tile of them reads the activations: m rows for its own 16 or more."""
    sizes = ENTRIES[place].row
    activations = sizes.batch * -(-sizes.n // 16) * sizes.m * sizes.k * sizes.dtype.size
    extra = sum(row["bytes_by_block"]) - weights
    assert 0 < extra <= activations
    assert extra < weights or sizes.n < 32
