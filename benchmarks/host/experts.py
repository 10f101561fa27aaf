"""What the experts multiply in vain in prefill, and how one token's layer is launched."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.host.figure import Figure
from generator import WORKLOADS
from tilewright.core.call import Call
from tilewright.core.kernel import Launch, Workspace
from tilewright.hardware import ARCHS, GPUS, KIB, Gpu
from tilewright.measure import workload
from tilewright.ops.grouped_matmul.cost import rows_multiplied
from tilewright.ops.grouped_matmul.samples import GroupedMatmulRow
from tilewright.ops.grouped_matmul.space import SPACE

MOST_PADDING = {"h100": 1.22, "b200": 1.10}
# Of models that the default workload lacks: top_k, experts, n, k and layout.
OTHER_LAYERS = (
    (8, 128, 3072, 4096, "nt"),  # Qwen3-235B
    (10, 512, 1024, 2048, "nt"),  # Qwen3-Next
    (8, 64, 2048, 2048, "nt"),  # OLMoE
    (6, 64, 2816, 2048, "nt"),  # DeepSeek-V2-Lite
    (8, 160, 3072, 5120, "nt"),  # GLM-4.5
    (8, 384, 4096, 7168, "nt"),  # Kimi K2
    (4, 16, 21504, 6144, "nt"),  # DBRX
    (1, 16, 16384, 5120, "nn"),  # Llama 4 Scout
)
OTHER_TOKENS = (1000, 2048, 3000, 6000, 16384)
# With fewer for an expert on average, a batch waits for its weights whatever is multiplied.
FEWEST_PREFILL_ROWS = 64


def pick(problem: Any, gpu: Gpu) -> Any:
    """Among the variants that ship with any workload."""
    kernels = itertools.chain.from_iterable(SPACE.baseline(ARCHS[gpu.target]))
    able = (kernel for kernel in kernels if kernel.refusal(problem, gpu) is None)
    return min(able, key=lambda kernel: kernel.cost(problem, gpu).seconds)


def launches_of(call: Call, gpu: Gpu) -> list[Launch]:
    problems = call.lower().problems
    return [launch for one in problems for launch in pick(one, gpu).launches(one, gpu, Workspace(0))]


def padding(rows: Iterable[Any], gpu: Gpu) -> float:
    problems = (problem for row in rows for problem in row.call().lower().problems)
    return statistics.geometric_mean(rows_multiplied(pick(one, gpu), one) / one.slots for one in problems)


def figures() -> Iterator[Figure]:
    """Mixtures of experts: padding for a uniform router (modelled), and the plan for one token (counted)"""
    default = [one.row for one in workload.read([WORKLOADS / "grouped_matmul.csv"]) if "prefill" in one.name]
    others = [
        GroupedMatmulRow(tokens=tokens, top_k=top_k, experts=experts, n=n, k=k, layout=layout, form="moe")  # type: ignore[arg-type]
        for (top_k, experts, n, k, layout), tokens in itertools.product(OTHER_LAYERS, OTHER_TOKENS)
        if tokens * top_k >= FEWEST_PREFILL_ROWS * experts
    ]
    deepseek = GroupedMatmulRow(tokens=1, top_k=8, experts=256, n=512, k=7168, form="moe").call()
    for name, most in MOST_PADDING.items():
        gpu = GPUS[name]
        for what, rows in (("the default workload", default), (f"{len(others)} other layers", others)):
            ratio = padding(rows, gpu)
            subject = f"{name}: rows multiplied for a real one, {what}"
            yield Figure(subject, f"{ratio:.3f}", f"at most {most:.2f}", ratio <= most)

        launches = launches_of(deepseek, gpu)
        yield Figure(
            f"{name}: launches of moe at one token", str(len(launches)), "at most 3", len(launches) <= 3
        )
        first, second = launches[-3:-1]
        sms = min(first.blocks, second.blocks, gpu.sms)
        yield Figure(
            f"{name}: SMs in use for DeepSeek's experts at one token", str(sms), "at least 120", sms >= 120
        )
        ahead = first.arguments.scheduler.next_weights  # type: ignore[attr-defined]
        yield Figure(
            f"{name}: KiB of its second weights that each of those prefetches",
            f"{ahead.share_bytes / KIB:.0f}",
        )
