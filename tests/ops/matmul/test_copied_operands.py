"""Operands that the fast loaders cannot read where they lie are first copied to the workspace."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import amid_nans, get, put, small_integers
from tests.runtime.sizes.ranges import RangePlan, planned_alone, where_planning_parts
from tilewright.core.layout import Layout
from tilewright.dtypes import BFLOAT16, FLOAT32
from tilewright.hardware import GPUS
from tilewright.ops.matmul import LINEAR, MATMUL
from tilewright.runtime.launch_plan import make_plan

pytestmark = pytest.mark.filterwarnings("ignore::tilewright.PerformanceWarning")
FAST = tw.Config(async_copy=True)


def is_copied(plan):
    return plan.kernels[0].endswith("_pack")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rows_at_every_offset_from_a_vector(device, dtype):
    """An odd pitch gives them all, and the NaN around each row would show a byte too many."""
    rng = np.random.default_rng(0)
    for k in (5, 291):
        x, weight = small_integers(rng, (19, k)), small_integers(rng, (24, k))
        arrays = [amid_nans(values, device, (1, 3), dtype) for values in (x, weight)]
        plan = tw.plan(tw.linear, *arrays, out_dtype="float32", config=FAST)
        assert is_copied(plan) and not any("_pack" in name for name in plan.kernels[1:])
        assert np.array_equal(get(plan(*arrays)), x @ weight.T)


def test_a_copy_reads_nothing_past_either_end_of_its_array(device):
    rng = np.random.default_rng(1)
    a, b = small_integers(rng, (2, 3, 9, 301)), small_integers(rng, (3, 301, 259))
    arrays = put(a, device, "bfloat16"), put(b, device, "bfloat16")
    assert np.array_equal(get(tw.matmul(*arrays, out_dtype="float32", config=FAST)), a @ b)


def test_fp8_is_turned_to_run_along_k(device):
    rng = np.random.default_rng(2)
    a, b = small_integers(rng, (40, 150)), small_integers(rng, (150, 72))
    fp8, one = "float8_e4m3fn", put(1.0, device, "float32")
    arrays = put(a.T.copy(), device, fp8).T, put(b, device, fp8), one, one
    plan = tw.plan(tw.scaled_matmul, *arrays, out_dtype="float32", config=FAST)
    assert is_copied(plan)
    assert np.array_equal(get(plan(*arrays)), a @ b)


def test_an_unaligned_row_has_the_bits_of_an_aligned_one(device):
    rng = np.random.default_rng(3)
    x, weight = rng.standard_normal((20, 72)), put(rng.standard_normal((32, 72)), device, "bfloat16")
    aligned, unaligned = put(x, device, "bfloat16"), amid_nans(x, device, (1, 3), "bfloat16")
    options = {"out_dtype": "float32", "config": tw.Config(batch_invariant=True)}
    assert np.array_equal(*(get(tw.linear(one, weight, **options)) for one in (aligned, unaligned)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("n", "has_bias"), [(1, True), (4, False)])
def test_a_float32_matrix_times_a_few_vectors_takes_the_flat_tile(device, transposed, n, has_bias):
    rng = np.random.default_rng(4)
    a, b, bias = small_integers(rng, (520, 96)), small_integers(rng, (96, n)), small_integers(rng, n)
    matrix = put(a.T.copy(), device, "float32").T if transposed else put(a, device, "float32")
    vectors = put(b, device, "float32")
    options = {"bias": put(bias, device, "float32")} if has_bias else {}
    flat = tw.Config(tile_m=16)
    assert np.array_equal(get(tw.matmul(matrix, vectors, config=flat, **options)), a @ b + bias * has_bias)

    matrix, vectors = Layout.dense(FLOAT32, (8192, 8192)), Layout.dense(FLOAT32, (8192, n))
    call = MATMUL.describe(matrix.permuted((1, 0)) if transposed else matrix, vectors)
    assert any("_16x128x" in name for name in make_plan(call, GPUS[device.gpu.name]).kernels)


@pytest.mark.parametrize("gpu", ["h100", "b200", "a100"])
def test_the_workspace_holds_only_the_operand_at_fault(gpu):
    x, weight = Layout(BFLOAT16, (4096, 4096), (4096, 1)), Layout(BFLOAT16, (4096, 4096), (4097, 1))
    plan = make_plan(LINEAR.describe(x, weight), GPUS[gpu])
    assert is_copied(plan) and "_any_" not in plan.kernels[1]
    assert 2 * weight.size <= plan.workspace_bytes < 4 * weight.size


def test_a_huge_view_of_a_small_array_is_not_copied():
    windows, weight = Layout(BFLOAT16, (1 << 20, 4096), (1, 1)), Layout.dense(BFLOAT16, (4096, 4096))
    assert make_plan(LINEAR.describe(windows, weight), GPUS["h100"]).workspace_bytes == 0


@pytest.mark.parametrize("gpu", ["h100", "b200", "a100"])
def test_one_plan_copies_a_range_of_rows(gpu):
    weight = Layout.dense(BFLOAT16, (4096, 4095))
    first, second = (LINEAR.describe(Layout.dense(BFLOAT16, (m, 4095)), weight) for m in (2050, 2111))
    bound = RangePlan.of(first, GPUS[gpu]).bound_to(second)
    assert bound == planned_alone(second, GPUS[gpu]), where_planning_parts(first, second, GPUS[gpu])


@pytest.mark.parametrize("k", [(1 << 28) + 1, (1 << 30) + (1 << 20) + 1])
def test_a_copy_counts_its_turns_in_32_bits(k):
    """A few very long rows take as many as 16 would."""
    x = Layout.dense(FLOAT32, (1, k))._replace(alignment=4)
    launches = make_plan(LINEAR.describe(x, x), GPUS["h100"]).launches
    copies = [launch for launch in launches if launch.cubin.endswith("_pack")]
    assert len(copies) == (k < 1 << 30)
