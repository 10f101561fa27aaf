"""Turns the masks of transformers into what our attention takes: a range of keys for each sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from tilewright.errors import UnsupportedError
from tilewright.ops.attention.problem import Alignment

WAY_OUT = "patch the model with attention=False to keep PyTorch's attention"


class KeyRanges(NamedTuple):
    """Stands where a model's mask would. It is no tensor, so code that would compute with one fails."""

    keys: int
    causal: Alignment | None
    window: int | None
    start: Tensor | None
    end: Tensor | None

    @property
    def ndim(self) -> int:
        """transformers takes a mask of four axes as prepared already."""
        return 4

    def __radd__(self, bias: object) -> NoReturn:
        raise UnsupportedError(
            f"this model adds a bias to its mask, and Tilewright's is no tensor: {WAY_OUT}"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"this model asks its mask for .{name}, and Tilewright's is no tensor: {WAY_OUT}"
        )


def key_ranges(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | KeyRanges | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **others: Any,
) -> KeyRanges:
    """The mask function of transformers' AttentionMaskInterface. A static cache's q_offset is on the GPU."""
    # With a static cache, generate() prepares the mask, and the model then asks again.
    if isinstance(attention_mask, KeyRanges):
        return attention_mask
    is_causal = "allow_is_bidirectional_skip" not in others
    window = local_size if is_causal else None
    first_query = q_offset - kv_offset
    causal: Alignment | None = None
    if is_causal:
        causal = "top_left" if isinstance(first_query, int) and first_query == 0 else "bottom_right"

    start = end = None
    if causal == "bottom_right" and (isinstance(first_query, Tensor) or first_query + q_length != kv_length):
        end = torch.zeros(batch_size, dtype=torch.int32, device=device) + (first_query + q_length)
    if attention_mask is not None:
        padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        start, end = _unpadded_range(padded[:, kv_offset : kv_offset + kv_length], end, causal, q_length)
        start, end = start.expand(batch_size), end.expand(batch_size)

    if not _is_plain(mask_function, is_causal, window):
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        wanted = masking_utils.sdpa_mask(
            *sizes,
            mask_function,
            attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        ours = _visible(KeyRanges(kv_length, causal, window, start, end), q_length, first_query, device)
        rule = "only a causal or full mask, with padding and a causal window: no packed sequences or chunks"
        _require((wanted == ours).all(), rule, q_length)
    return KeyRanges(kv_length, causal, window, start, end)


def _unpadded_range(
    valid: Tensor, filled: Tensor | None, causal: Alignment | None, queries: int
) -> tuple[Tensor, Tensor]:
    """`filled` is how much of a static cache is in use."""
    keys = torch.arange(valid.shape[1], dtype=torch.int32, device=valid.device)
    start = torch.where(valid, keys, valid.shape[1]).amin(1)
    if causal == "bottom_right":
        # The kernel puts the last query at the range's end, so that cannot move to leave padding out.
        end = torch.full_like(start, valid.shape[1]) if filled is None else filled
        fits = (valid == (keys >= start[:, None])) | (keys >= end[:, None])
        _require(fits.all(), "padding only on the left once a cache is in use", queries)
    else:
        end = start + valid.sum(1, dtype=torch.int32)
        fits = valid == ((keys >= start[:, None]) & (keys < end[:, None]))
        _require(fits.all(), "padding only at a sequence's two ends", queries)
    return start, end


def _visible(ranges: KeyRanges, queries: int, first_query: int | Tensor, device: Any) -> Tensor:
    """The mask that the kernel applies."""
    keys = torch.arange(ranges.keys, device=device)
    behind = torch.arange(queries, device=device)[:, None] + first_query - keys
    visible = behind >= 0 if ranges.causal else torch.ones_like(behind, dtype=torch.bool)
    if ranges.window:
        visible = visible & (behind < ranges.window)
    if ranges.start is not None:
        visible = visible & (keys >= ranges.start[:, None, None, None])
    if ranges.end is not None:
        visible = visible & (keys < ranges.end[:, None, None, None])
    return visible


def _is_plain(mask_function: Callable[..., Any], is_causal: bool, window: int | None) -> bool:
    """Whether it is known to be ours without building it, which takes memory for every score."""
    if window is None:
        plain = masking_utils.causal_mask_function if is_causal else masking_utils.bidirectional_mask_function
        return mask_function is plain
    # The compiler cannot trace a look into a closure.
    return not torch.compiler.is_compiling() and _alike(
        mask_function, masking_utils.sliding_window_causal_mask_function(window)
    )


def _alike(given: Any, known: Any) -> bool:
    """`known` is a closure over closures, tuples of them and integers."""
    if type(given) is not type(known):
        return False
    if isinstance(known, tuple):
        return len(given) == len(known) and all(map(_alike, given, known))
    if not callable(known):
        return bool(given == known)
    captured = (tuple(cell.cell_contents for cell in one.__closure__ or ()) for one in (given, known))
    return given.__code__ is known.__code__ and _alike(*captured)


def _require(holds: Tensor, rule: str, queries: int) -> None:
    """An exception needs the host to wait, as transformers' own masks make it. Only a prompt may: a decoding
    step, compiled code and a graph assert on the device.
    """
    message = f"Tilewright's attention takes {rule}; change the input, or {WAY_OUT}"
    if torch.compiler.is_compiling() or not (holds.is_cpu or _may_wait(holds, queries)):
        torch._assert_async(holds, message)
    elif not holds:
        raise UnsupportedError(message)


def _may_wait(tensor: Tensor, queries: int) -> bool:
    return bool(queries > 1 and tensor.is_cuda and not torch.cuda.is_current_stream_capturing())
