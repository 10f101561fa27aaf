"""Batch axes that do not merge are planned once, and walked by the launcher."""

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.support import assert_equal, integers
from tilewright.core.layout import Layout
from tilewright.dtypes import FLOAT16
from tilewright.ops.add import ADD
from tilewright.ops.attention import ATTENTION
from tilewright.ops.matmul import MATMUL
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.launch_plan import make_plan


def apart(batches, *others):
    """Each batch axis is a slice of a longer one."""
    return Layout.dense(FLOAT16, (*(size + 1 for size in batches), *others))._replace(
        shape=(*batches, *others)
    )


CALLS = {
    "attention": lambda batches: ATTENTION.describe(*[apart(batches, 1, 4, 64)] * 3),
    "matmul": lambda batches: MATMUL.describe(*[apart(batches, 16, 16)] * 2),
    "add": lambda batches: ADD.describe(*[apart(batches, 16)] * 2),
}


@pytest.mark.parametrize(
    ("op", "batches", "launches"),
    [
        ("attention", (64, 64), 64),
        ("attention", (3, 9, 5), 15),
        ("matmul", (8,) * 6, 8**4),
        ("add", (8,) * 8, 8**4),
    ],
)
def test_one_launch_is_planned_for_all(op, batches, launches):
    plan = make_plan(CALLS[op](batches), get_device(0).gpu)
    assert (len(plan.launches), len(plan.kernels)) == (1, launches)


@pytest.mark.parametrize("op", CALLS)
def test_too_many_launches_are_refused(op):
    with pytest.raises(
        tw.UnsupportedError, match=r"would take \d+ launches; the limit is 65536: make the arrays"
    ):
        CALLS[op]((2,) * 21).lower()


def cut(values, axes, odd=False):
    """On the GPU, as a corner of a larger array. If `odd`, each step along the first axis is misaligned."""
    whole = np.pad(values, [(0, axis < axes) for axis in range(values.ndim)])
    flat = np.pad(whole.reshape(len(whole), -1), [(0, 0), (0, odd)])
    layout = Layout.dense(FLOAT16, whole.shape)
    strides = flat.shape[1], *layout.strides[1:]
    return tw.asarray(flat)._view(layout._replace(shape=values.shape, strides=strides))


@pytest.mark.parametrize("odd", [False, True])
def test_a_product_and_a_sum(odd):
    a, b, bias = integers((2, 3, 2, 3, 8, 16)), integers((2, 3, 2, 3, 16, 8), seed=1), integers(8, seed=2)
    product = tw.matmul(cut(a, 4, odd), cut(b, 4), bias=tw.asarray(bias))
    assert_equal(product, a @ b + bias)
    total = cut(a, 5, odd)
    assert_equal(tw.add(total, cut(a, 5), out=total), 2 * a)


def test_the_repeats_of_an_attention_have_their_own_bounds_and_share_a_workspace():
    shape, keys = (2, 3), 2048
    ends = np.arange(1, 7, dtype=np.int32).reshape(shape) * 100
    q, k = (np.zeros((*shape, 1, rows, 64), np.float16) for rows in (1, keys))
    v = k + (np.arange(keys)[:, None] % 100 + ends.reshape(*shape, 1, 1, 1)).astype(np.float16)
    arrays = [cut(one, 2) for one in (q, k, v)]
    plan = tw.plan(tw.attention, *arrays, kv_end=tw.asarray(ends), return_lse=True)
    result, lse = plan(*arrays, kv_end=tw.asarray(ends))
    assert len(plan.kernels) == 6 and plan.workspace_bytes
    np.testing.assert_allclose(result.numpy()[:, :, 0, 0, 0], ends + 49.5, rtol=1e-3)
    np.testing.assert_allclose(lse.numpy()[:, :, 0, 0], np.log(ends), rtol=1e-5)
