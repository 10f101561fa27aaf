"""What decode reads, on emulated GPUs with all their SMs."""

import pytest

from tests.ops.test_workload import ENTRIES, busiest_over_mean, launch_rows
from tilewright.gemm.quantized.decode import TILE_N
from tilewright.hardware import GPUS

DENSE = {
    place: entry
    for place, entry in ENTRIES.items()
    if place.rpartition("/")[2].startswith("quantized.csv") and getattr(entry.row, "m", 99) <= 32
}
QUICK = next(
    place for place, entry in DENSE.items() if (entry.row.m, entry.row.n, entry.row.k) == (16, 6144, 4096)
)


def rows_on_each_gpu():
    for gpu in ("h100", "a100", "l40s", "rtx5090", "b200", "thor"):
        yield pytest.param(gpu, list(DENSE), id=f"{gpu}-all", marks=pytest.mark.exhaustive)
    yield pytest.param("h100", [QUICK], id="h100-one")


@pytest.mark.parametrize(("gpu", "places"), list(rows_on_each_gpu()))
def test_codes_and_scales_are_read_once_and_evenly(gpu, places):
    ratios = {}
    for counted in launch_rows(gpu, *places, checks="off"):
        row, by_block = ENTRIES[counted["place"]].row, counted["bytes_by_block"]
        packings = row.call().packings.values()
        weights = sum(packing.used_bytes for packing in packings)
        x = row.m * row.k * row.dtype.size * len(packings)
        # Each tile reads x, and may be narrow. Four lanes of each block read each of its rows' factors.
        factors = len(by_block) * TILE_N * 4 * 4
        assert x * row.n / TILE_N <= sum(by_block) - weights <= x * (row.n // 96 + 1) + factors, row
        ratios[str(row)] = round(busiest_over_mean(by_block, GPUS[gpu].sms), 3)
    print("busiest SM over the mean:", ratios)
    assert max(ratios.values()) <= 1.2, ratios
