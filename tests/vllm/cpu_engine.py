"""vLLM's engine on CPU tensors, from a wheel that was built for GPUs."""

import contextlib
import functools

import torch
import vllm
from vllm.model_executor.layers import utils
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

HOPPER = DeviceCapability(9, 0)


def choose_as_on_a_gpu(platform, choice, attn_selector_config, **_):
    """The CPU's platform would pass over the user's choice."""
    reasons = choice.get_class().validate_configuration(
        device_capability=HOPPER, **attn_selector_config._asdict()
    )
    if reasons:
        raise ValueError(reasons)
    return choice.get_path()


@functools.cache
def adapt_platform():
    """The wheel lacks the CPU's compiled ops: one binds memory to NUMA nodes, and others multiply faster."""
    CpuPlatform.get_attn_backend_cls = classmethod(choose_as_on_a_gpu)
    utils.check_cpu_sgl_kernel = lambda *_: False
    torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
    torch.library.impl("_C::init_cpu_memory_env", "CompositeExplicitAutograd", lambda nodes: None)


@contextlib.contextmanager
def engine(folder, **options):
    adapt_platform()
    llm = vllm.LLM(
        str(folder),
        attention_backend="CUSTOM",
        enforce_eager=True,
        max_model_len=64,
        max_num_seqs=4,
        block_size=16,
        kv_cache_memory_bytes=1 << 21,
        gpu_memory_utilization=0.02,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
        **options,
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        # An engine freezes the environment's variables for its process.
        vllm.envs.disable_envs_cache()
