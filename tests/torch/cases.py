"""A small call of each op of tilewright.torch, and what its tests share."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def integers(*shape, dtype=torch.float16, grad=False):
    return torch.randint(-2, 3, shape).to(dtype).requires_grad_(grad)


def ids(*values):
    return torch.tensor(values, dtype=torch.int32)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.configs = [], []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.names.append(op.name())
        if op.namespace == "tilewright":
            named = zip(op._schema.arguments, arguments, strict=False)
            self.configs.append({argument.name: value for argument, value in named}.get("config"))
        return op(*arguments, **(keywords or {}))


# By name: the op, the shapes of its main operands, and its other arguments.
CASES = {
    "matmul": ("matmul", [(2, 1, 5, 16), (3, 16, 8)], {"bias": torch.ones(8), "activation": "relu"}),
    "vector": ("matmul", [(16,), (3, 16, 8)], {"out_dtype": "float32"}),
    "linear": ("linear", [(2, 5, 16), (8, 16)], {}),
    "residual": (
        "linear",
        [(2, 5, 16), (8, 16)],
        {"activation": "relu", "residual": torch.arange(80.0).view(2, 5, 8) / 3},
    ),
    "gated": ("gated_linear", [(2, 5, 16), (8, 16), (8, 16)], {}),
    "fp8": (
        "scaled_matmul",
        [(5, 16), (16, 8)],
        {"scale_a": torch.arange(5.0)[:, None], "scale_b": torch.tensor(0.5), "bias": torch.ones(8)},
    ),
    "attention": (
        "attention",
        [(2, 4, 5, 16), (1, 2, 7, 16), (1, 2, 7, 8)],
        {"causal": "bottom_right", "window": 3, "scale": 0.5, "sinks": torch.ones(4), "kv_end": ids(7, 6)},
    ),
    "lse": ("attention", [(5, 16), (5, 16), (5, 16)], {"causal": True, "return_lse": True}),
    "capped": ("attention", [(5, 16), (2, 2, 7, 16), (2, 2, 7, 16)], {"window": (2, None), "softcap": 2.0}),
    "packed": (
        "varlen_attention",
        [(5, 4, 16), (7, 2, 16), (7, 2, 8)],
        {"cu_seqlens_q": ids(0, 1, 5), "cu_seqlens_k": ids(0, 3, 7), "window": (1, 1), "return_lse": True},
    ),
    "paged": (
        "varlen_attention",
        [(5, 4, 16), (3, 4, 2, 16), (3, 4, 2, 16)],
        {
            "cu_seqlens_q": ids(0, 1, 5),
            "seqlens_k": ids(3, 7),
            "page_table": ids([1, -1], [2, 0]),
            "causal": True,
        },
    ),
    "routed": ("grouped_matmul", [(2, 16), (3, 8, 16)], {"expert_ids": ids([0, 2], [1, 0])}),
    "sorted": ("grouped_matmul", [(5, 16), (2, 8, 16)], {"offsets": ids(2, 5), "bias": torch.ones(2, 8)}),
    "moe": (
        "moe",
        [(2, 16), (3, 16, 16), (3, 16, 8)],
        {
            "expert_ids": ids([0, 2], [1, 0]),
            "routing_weights": torch.full((2, 2), 1 / 3),
            "residual": torch.arange(32.0).view(2, 16) / 3,
        },
    ),
    "norm": ("rms_norm", [(2, 5, 16), (16,)], {"eps": 0.5, "weight_offset": 1.0}),
    "conv2d": (
        "conv2d",
        [(2, 8, 6, 5), (16, 8, 3, 2)],
        {"stride": (2, 1), "padding": 1, "bias": torch.ones(16)},
    ),
}
DIFFERENTIABLE = [
    case for case in CASES if CASES[case][0] in ("matmul", "linear", "gated_linear", "rms_norm")
]
every_case = pytest.mark.parametrize("case", CASES)


def call(module, case, operands, **others):
    name, _, options = CASES[case]
    return getattr(module, name)(*operands, **options | others)


def operands_of(case, **kind):
    kind |= {"dtype": torch.float8_e4m3fn} if case == "fp8" else {}
    return [integers(*shape, **kind) for shape in CASES[case][1]]


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
