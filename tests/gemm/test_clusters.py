"""A cluster lies within one GPC, so fewer fit at once than the SMs would suggest."""

import dataclasses
import json

import pytest

from emulator.api import environment
from tests.runtime.support import run_python
from tilewright.core.kernel import Workspace
from tilewright.dtypes import BFLOAT16
from tilewright.gemm.space import cluster_split_k
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import ARCHS, GPUS, resident_clusters
from tilewright.ops.matmul.kernel import Matmul
from tilewright.ops.matmul.samples import MatmulRow

H100 = GPUS["h100"]
ALONE_ON_ITS_SM = Matmul(ARCHS["sm_90a"], Wgmma(BFLOAT16, "nt", 128, 128, 64, 4), *cluster_split_k())


def splits_for(tiles, gpu):
    (problem,) = MatmulRow(m=128, n=128 * tiles, k=16384).call().lower().problems
    (launch,) = ALONE_ON_ITS_SM.launches(problem, gpu, Workspace(0))
    return launch.cluster_blocks


@pytest.mark.parametrize(("tiles", "splits"), [(22, 5), (23, 4), (15, 8), (16, 6)])
def test_an_h100_takes_no_second_wave_for_a_cluster_too_many(tiles, splits):
    """23 fives and 16 eights have SMs enough, but no GPCs to lie in."""
    assert splits_for(tiles, H100) == splits


def test_the_drivers_answer_comes_before_the_table():
    pairs_only = dataclasses.replace(H100, occupancy=lambda name: (0, 132, 66, 0, 0, 0, 0, 0, 0))
    assert splits_for(15, pairs_only) == 2


@pytest.mark.parametrize(("name", "arch"), [("h100", "sm90a"), ("b200", "sm100f")])
def test_a_device_asks_its_driver(emulator, name, arch):
    script = (
        "import json; from tilewright.runtime.cuda.device import get_device; "
        "ask = get_device(0).gpu.occupancy; "
        f"print(json.dumps([ask('matmul_{arch}_bf16_nt_16x64x128_s5_split'), ask('not_shipped')]))"
    )
    answers = json.loads(run_python("-c", script, env=environment(gpus=name)).stdout)
    assert answers == [list(resident_clusters(GPUS[name], blocks_per_sm=2)), None]
