"""tw.topk_routing."""

import numpy as np
import pytest

import tilewright as tw
from emulator import cuda
from tests.ops.support import Scattered, get, put, rounded
from tests.ops.traffic import traffic

NAN, INF = np.nan, np.inf


def route(device, logits, top_k, dtype="float32", bias=None, **options):
    bias = None if bias is None else put(bias, device, "float32")
    ids, weights = tw.topk_routing(put(logits, device, dtype), top_k, bias=bias, **options)
    assert (ids.dtype, weights.dtype) == ("int32", "float32")
    return ids.numpy().tolist(), get(weights)


def routed(row, top_k, score, normalize, bias, groups, top_groups):
    """One token, by Python's stable sort."""
    scores = np.exp(row) / (np.exp(row).sum() if score == "softmax" else 1 + np.exp(row))
    keys, runs = scores + bias, np.split(np.arange(len(row)), groups)
    kept = sorted(runs, key=lambda run: -np.sort(keys[run])[-2:].sum())[:top_groups]
    ids = sorted(np.sort(np.concatenate(kept)), key=lambda expert: -keys[expert])[:top_k]
    return ids, scores[ids] / (scores[ids].sum() if normalize else 1)


@pytest.mark.every_device
def test_rows_with_ties_and_with_nothing_to_choose(device):
    ids, weights = route(device, [[NAN] * 6, [-INF] * 6, [0] * 6, [0] * 5 + [np.log(3)]], 2, "float16")
    assert ids == [[-1, -1], [-1, -1], [0, 1], [5, 0]]
    np.testing.assert_allclose(weights, [[0, 0], [0, 0], [0.5, 0.5], [0.75, 0.25]], rtol=1e-4)


@pytest.mark.parametrize("steering", [{}, {"bias": [0] * 4}, {"groups": 2}], ids=str)
def test_logits_that_are_not_finite_or_are_far_apart(device, steering):
    logits = [
        [NAN, -INF, NAN, 1],
        [INF, INF, 0, NAN],
        [-0.0, 0.0, -9, -9],
        [-3e38, -3e38, 3e38, 0],
        [NAN] * 4,
    ]
    ids, weights = route(device, logits, 2, **steering)
    # With a bias the scores are ranked, and all that are too small for float32 tie.
    second = 0 if "bias" in steering else 3
    expected = [[3, -1], [0, 1], [0, 1], [2, second], [-1, -1]]
    assert ids == expected
    np.testing.assert_allclose(weights, [[1, 0], [0.5, 0.5], [0.5, 0.5], [1, 0], [0, 0]], rtol=1e-6)


def test_a_bias_of_minus_infinity_bars_an_expert_and_scores_of_0_give_no_nan(device):
    ids, weights = route(device, [[9, -200, -200, 9]], 3, score="sigmoid", bias=[-INF, -2, -1, NAN])
    assert ids == [[2, 1, -1]] and not weights.any()


def test_a_group_counts_as_its_two_best_and_the_others_are_barred_whatever_their_keys(device):
    bias = [-2, -9, -9, -3, -3, -4]
    ids, weights = route(device, [[0] * 6], 3, score="sigmoid", bias=bias, groups=2, normalize=False, scale=4)
    assert ids == [[3, 4, 5]]
    np.testing.assert_allclose(weights, 2, rtol=1e-6)


def test_random_routers_with_many_ties(device):
    rng = np.random.default_rng(device.ordinal)
    for _ in range(25):
        groups, size = [(1, 1), (1, 60), (1, 257), (1, 1024), (8, 32), (3, 2), (32, 20), (2, 77)][
            rng.integers(8)
        ]
        top_groups, dtype = int(rng.integers(groups)) + 1, rng.choice(["float16", "bfloat16", "float32"])
        top_k, experts = int(rng.integers(min(size * top_groups, 32))) + 1, groups * size
        options = {"score": rng.choice(["softmax", "sigmoid"]), "normalize": rng.random() < 0.5}
        options |= {"groups": groups, "top_groups": top_groups}
        logits = rounded(rng.choice(rng.standard_normal(experts // 2 + 1), (3, experts)), dtype)
        bias = rounded(rng.standard_normal(experts) / 8, "float16") * (rng.random() < 0.5)
        given = Scattered(rng, logits, device, dtype, tidy=False).tensor
        steering = put(bias[::-1], device)[::-1] if bias.any() else None
        ids, weights = tw.topk_routing(given, top_k, bias=steering, **options)
        expected = [routed(row, top_k, bias=bias, **options) for row in logits]
        assert ids.numpy().tolist() == [one for one, _ in expected]
        np.testing.assert_allclose(get(weights), [one for _, one in expected], rtol=2e-6)


def test_a_tokens_bits_do_not_depend_on_the_batch(device):
    logits, options = np.random.default_rng(0).standard_normal((37, 100)), {"top_k": 6, "normalize": False}
    ids, weights = route(device, logits, config=tw.Config(batch_invariant=True), **options)
    for count in (1, 6):
        some_ids, some_weights = route(device, logits[-count:], **options)
        assert some_ids == ids[-count:] and (some_weights == weights[-count:]).all()


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 2), ("float32", 4)])
def test_each_byte_moves_once_and_as_vectors(device, emulator, dtype, size):
    """A lane stores one id and one weight, so a warp's stores lie side by side."""
    logits, nbytes = tw.zeros((16, 384), dtype, device.ordinal), 16 * 384 * size
    assert traffic(device, tw.topk_routing, logits, 8) == [(nbytes, 16 * 8 * 8), (nbytes, 0)]


def test_out_has_any_strides_and_lets_a_graph_and_a_plan_hold_the_call():
    logits, ids, weights = tw.zeros((2, 4), "float16"), tw.zeros((2, 4), "int32"), tw.zeros((2, 2), "float32")
    out, stream = (ids[:, ::-2], weights.T), cuda.Stream()
    plan = tw.plan(tw.topk_routing, logits, 2, out=out)
    for call in (lambda **given: tw.topk_routing(logits, 2, **given), lambda **given: plan(logits, **given)):
        with stream.capture() as replay:
            assert call(out=out, stream=stream.handle) == out
        for values, expected in (([9, 0, 0, 0], [0, 1, 0, 0]), ([0, 0, 0, 9], [0, 0, 0, 3])):
            logits.copy_from([values] * 2, stream=stream.handle)
            replay()
            assert ids.numpy().tolist() == [expected] * 2 and weights.numpy().round().tolist() == [
                [1, 1],
                [0, 0],
            ]
    with pytest.raises(tw.ShapeError, match="was made without it"):
        tw.plan(tw.topk_routing, logits, 2)(logits, out=out)


def test_no_tokens_give_empty_results():
    assert [one.shape for one in tw.topk_routing(np.zeros((0, 8), "float16"), 2)] == [(0, 2)] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": np.zeros(64, "float16")}, r"logits is \(64,\); it must be \[T, E\]"),
        ({"logits": np.zeros((2, 64))}, "logits is float64"),
        ({"logits": np.zeros((2, 1025), "float16")}, "experts in logits is 1025; the limit is 1024"),
        ({"top_k": 0}, "top_k is 0; it must be a whole number from 1 to 64"),
        ({"top_k": 2.0}, "top_k is 2.0"),
        ({"top_k": 33}, "top_k is 33; the limit is 32"),
        ({"top_k": 9, "groups": 8}, "top_k is 9.* 1 to 8, the experts to choose from"),
        ({"groups": 5}, "groups is 5; it must divide the 64 experts"),
        ({"groups": 64}, "groups of 2 or more"),
        ({"groups": 4, "top_groups": 5}, "top_groups is 5.* 1 to 4"),
        ({"score": "tanh"}, "score is 'tanh'"),
        ({"normalize": None}, "normalize must be True or False"),
        ({"scale": INF}, "scale is inf"),
        ({"bias": np.zeros(8, "float32")}, r"bias is \(8,\); it must be \(64,\)"),
        ({"out": [np.zeros((2, 2), "int32")]}, r"(?s)out is .*tuple of arrays: \(ids, weights\)"),
        ({"out": (np.zeros((2, 2), "int32"), None)}, "weights is a NoneType"),
        ({"out": (np.zeros((2, 2), "int64"), np.zeros((2, 2), "float32"))}, "ids in out is int64"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_errors(changes, message):
    with pytest.raises(tw.Error, match=message):
        tw.topk_routing(**{"logits": np.zeros((2, 64), "float16"), "top_k": 2} | changes)
