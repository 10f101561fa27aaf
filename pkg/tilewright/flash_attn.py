"""FlashAttention's three functions, for inference: `from tilewright.flash_attn import flash_attn_func`.

Arguments have version 2's order. Version 3's and 4's may be given by name. What our kernels lack is refused
by name, and hints that only tune FlashAttention's kernels are ignored. The module needs torch.
"""

from tilewright.torch._flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
