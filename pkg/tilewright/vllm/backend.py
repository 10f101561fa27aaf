"""What the backend supports. vLLM refuses by name whatever is not declared here."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, ClassVar

import torch
import vllm
from vllm.v1.attention.backend import AttentionBackend

from tilewright.runtime import library
from tilewright.vllm import TESTED_VERSION
from tilewright.vllm.layer import ATTENTION_TYPES, CACHE_DTYPES, TilewrightImpl
from tilewright.vllm.metadata import TilewrightMetadataBuilder

if TYPE_CHECKING:
    from vllm.platforms.interface import DeviceCapability

if vllm.__version__.split(".")[:2] != TESTED_VERSION.split(".")[:2]:
    warnings.warn(
        f"Tilewright's attention backend was tested with vLLM {TESTED_VERSION}, not {vllm.__version__}",
        stacklevel=1,
    )


class TilewrightBackend(AttentionBackend):
    """Its base's defaults allow every head size, block size and cache layout, and so do the kernels."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(CACHE_DTYPES)
    # vLLM then calls `do_kv_cache_update`, and not for a layer that reads another's cache.
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        """vLLM looks this up in its enumeration of backends."""
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[TilewrightImpl]:
        return TilewrightImpl

    @staticmethod
    def get_builder_cls() -> type[TilewrightMetadataBuilder]:
        return TilewrightMetadataBuilder

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return any(arch.runs_on((capability.major, capability.minor)) for arch in library.shipped().archs)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ATTENTION_TYPES

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        """`Config(batch_invariant=True)` is not enough, since vLLM cuts a prompt where the batch has room.

        A row's bits still depend on the cut under a window, and where it leaves one query with many keys.
        """
        return False

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: object, **__: object
    ) -> str | None:
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a {kv_cache_dtype} KV cache needs a {kv_cache_dtype} model, not {dtype}"
        return None
