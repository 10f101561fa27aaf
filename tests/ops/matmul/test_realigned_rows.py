"""On Hopper, a large A whose rows start anywhere is read where it lies."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import amid_nans, get, put, small_integers
from tilewright.hardware import GPUS
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.launch_plan import make_plan


@pytest.mark.parametrize("layout", ["nn", "tn"])
def test_no_neighbour_of_a_row_reaches_a_sum(hopper, layout):
    """An odd pitch gives every offset from 16 bytes, and the rows end at each side of a line's last chunk."""
    device, rng = get_device(0), np.random.default_rng(0)
    variant = library.shipped().variants_on(device)[f"matmul_sm90a_bf16_{layout}_128x256x64_s4_c2x1_realign"]
    for length, step in ((1, 1), (127, 1), (129, -1), (135, 1), (137, 1)):
        stored = small_integers(rng, (131, length))
        array = amid_nans(stored, device, (1, 3), "bfloat16")[::step]
        a, array = (stored[::step], array) if layout == "nn" else (stored[::step].T, array.T)
        b = small_integers(rng, (a.shape[1], 8))
        result = tw.matmul(array, put(b, device, "bfloat16"), out_dtype="float32", config=variant)
        assert np.array_equal(get(result), a @ b), length


@pytest.mark.filterwarnings("error::tilewright.PerformanceWarning")
@pytest.mark.parametrize(("layout", "m", "k"), [("nn", 8192, 50257), ("tn", 50257, 8192)])
def test_the_gradients_of_gpt2s_head_take_one_launch(layout, m, k):
    plan = make_plan(MatmulRow(layout=layout, m=m, n=768, k=k).call(), GPUS["h100"])
    assert (len(plan.launches), plan.workspace_bytes) == (1, 0)
