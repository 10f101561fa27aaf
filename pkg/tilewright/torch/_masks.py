"""Turns the masks of transformers into what our attention takes: ranges of keys, or packed sequences."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from tilewright.errors import UnsupportedError
from tilewright.ops.attention.checks import Window
from tilewright.ops.attention.problem import Alignment

WAY_OUT = "patch the model with attention=False to keep PyTorch's attention"
# Compiled code cannot size an array by its values. It has room for this many packed sequences beyond the rows
# of the batch, or for one in so many tokens.
COMPILED_SEQUENCES, COMPILED_TOKENS_EACH = 64, 16

# The ids of the configs whose model has been given a prompt that a cache cannot go on from on our kernels.
_IRREGULAR: set[int] = set()


class KeyRanges(NamedTuple):
    """Stands where a model's mask would. It is no tensor, so code that would compute with one fails."""

    keys: int
    causal: Alignment | None
    window: Window
    start: Tensor | None
    end: Tensor | None
    # If the rows of the batch are cut into sequences: where each starts, with all rows laid end to end.
    boundaries: Tensor | None = None
    # What one layer has worked out from it, for the others of the same forward pass.
    memo: dict[str, Any] | None = None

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
    config: object = None,
    **others: Any,
) -> KeyRanges | Tensor:
    """The mask function of transformers' AttentionMaskInterface. A static cache's q_offset is on the GPU.

    A mask that no ranges express is given as booleans, for the model's own attention.
    """
    # With a static cache, generate() prepares the mask, and the model then asks again.
    if isinstance(attention_mask, KeyRanges):
        return attention_mask

    def whole() -> Tensor:
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        options = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": device}
        return masking_utils.sdpa_mask(*sizes, mask_function, attention_mask, **options)

    is_causal = "allow_is_bidirectional_skip" not in others
    window: Window = local_size if is_causal or local_size is None else (local_size, local_size)
    first_query = q_offset - kv_offset
    causal: Alignment | None = None
    if is_causal:
        causal = "top_left" if isinstance(first_query, int) and first_query == 0 else "bottom_right"
    is_self_attention = q_length == kv_length and isinstance(first_query, int) and first_query == 0
    if isinstance(window, tuple) and not is_self_attention:
        return whole()
    check = _Check(config, q_length, causal, torch.device(device))

    start = end = None
    if causal == "bottom_right" and (isinstance(first_query, Tensor) or first_query + q_length != kv_length):
        end = torch.zeros(batch_size, dtype=torch.int32, device=device) + (first_query + q_length)
    if attention_mask is not None:
        padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        start, end, fits = _unpadded_range(padded[:, kv_offset : kv_offset + kv_length], end, causal)
        rule = (
            "on the left once a cache is in use" if causal == "bottom_right" else "at a sequence's two ends"
        )
        if not check.passes(fits, f"padding only {rule}"):
            return whole()
        if causal == "top_left":
            check.foresee(end == q_length)
        start, end = start.expand(batch_size), end.expand(batch_size)

    ranges = KeyRanges(kv_length, causal, window, start, end, memo={})
    plain = _plain(is_causal, local_size)
    if not _is_known(mask_function, plain):
        # transformers forbids skipping the mask if it has found packed sequences.
        may_skip = others.get("allow_is_causal_skip") or others.get("allow_is_bidirectional_skip")
        if is_self_attention and attention_mask is None and not (use_vmap or may_skip):
            ranges = ranges._replace(boundaries=_boundaries_in(mask_function, batch_size, q_length, device))
        if ranges.boundaries is None or not _is_known(mask_function, _packed(plain)):
            wanted = whole()
            rule = "only a causal or full mask, with a window and with padding or packed sequences"
            if not check.passes(wanted == _visible(ranges, batch_size, q_length, first_query, device), rule):
                return wanted

    if isinstance(window, tuple) and start is not None and end is not None:
        # The kernel would put the last query at a range's end, so padding becomes sequences of its own.
        rows = torch.arange(batch_size + 1, dtype=torch.int32, device=device) * q_length
        cuts = torch.stack([rows[:-1], rows[:-1] + start, rows[:-1] + end], dim=1)
        return ranges._replace(start=None, end=None, boundaries=torch.cat([cuts.flatten(), rows[-1:]]))
    return ranges


def _boundaries_in(mask_function: Callable[..., Any], batch: int, length: int, device: Any) -> Tensor:
    """A sequence starts at each token that does not see the one before."""
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(length, device=device)[None]
    return boundaries_of(mask_function(rows, 0, tokens[:, 1:], tokens[:, :-1]).expand(batch, -1))


def boundaries_of(continues: Tensor) -> Tensor:
    """From whether each token but the first of its row goes on with the sequence before it."""
    starts = torch.nn.functional.pad(~continues, (1, 0), value=True).flatten()
    marks = torch.nn.functional.pad(starts, (0, 1), value=True)
    if not masking_utils.is_tracing(marks):
        return marks.nonzero().flatten().int()
    room = continues.shape[0] + COMPILED_SEQUENCES + starts.shape[0] // COMPILED_TOKENS_EACH
    _assert(starts.sum() <= room, "fewer packed sequences than this in compiled code")
    return torch.nonzero_static(marks, size=room + 1, fill_value=starts.shape[0]).flatten().int()


def _unpadded_range(
    valid: Tensor, filled: Tensor | None, causal: Alignment | None
) -> tuple[Tensor, Tensor, Tensor]:
    """And whether it is right about each key. `filled` is how much of a static cache is in use."""
    keys = torch.arange(valid.shape[1], dtype=torch.int32, device=valid.device)
    start = torch.where(valid, keys, valid.shape[1]).amin(1)
    if causal == "bottom_right":
        # The kernel puts the last query at the range's end, so that cannot move to leave padding out.
        end = torch.full_like(start, valid.shape[1]) if filled is None else filled
        fits = (valid == (keys >= start[:, None])) | (keys >= end[:, None])
    else:
        end = start + valid.sum(1, dtype=torch.int32)
        fits = valid == ((keys >= start[:, None]) & (keys < end[:, None]))
    return start, end, fits


def as_tensor(ranges: KeyRanges, batch: int, queries: int, device: torch.device) -> Tensor:
    """Booleans of four axes. Autograd keeps each layer's mask, so the layers share one."""
    memo = {} if ranges.memo is None or torch.compiler.is_compiling() else ranges.memo
    if "visible" not in memo:
        first_query: int | Tensor = 0
        if ranges.causal == "bottom_right":
            first_query = (ranges.keys if ranges.end is None else ranges.end[:, None, None, None]) - queries
        memo["visible"] = _visible(ranges, batch, queries, first_query, device).expand(batch, 1, -1, -1)
    return memo["visible"]


def _visible(ranges: KeyRanges, batch: int, queries: int, first_query: int | Tensor, device: Any) -> Tensor:
    """The mask that the kernel applies."""
    keys = torch.arange(ranges.keys, device=device)
    behind = torch.arange(queries, device=device)[:, None] + first_query - keys
    visible = behind >= 0 if ranges.causal else torch.ones_like(behind, dtype=torch.bool)
    if ranges.window is not None:
        visible = visible & (
            behind < ranges.window if isinstance(ranges.window, int) else behind.abs() <= ranges.window[0]
        )
    if ranges.boundaries is not None:
        tokens = torch.arange(batch * queries, dtype=torch.int32, device=device)
        owners = torch.searchsorted(ranges.boundaries, tokens, right=True).view(batch, 1, 1, queries)
        visible = visible & (owners == owners.mT)
    if ranges.start is not None:
        visible = visible & (keys >= ranges.start[:, None, None, None])
    if ranges.end is not None:
        visible = visible & (keys < ranges.end[:, None, None, None])
    return visible


def _plain(is_causal: bool, window: int | None) -> Any:
    if window is None:
        return masking_utils.causal_mask_function if is_causal else masking_utils.bidirectional_mask_function
    if is_causal:
        return masking_utils.sliding_window_causal_mask_function(window)
    return masking_utils.sliding_window_bidirectional_mask_function(window)


def _packed(plain: Callable[..., Any]) -> Any:
    """As transformers builds it from `position_ids`."""
    within = masking_utils.remap_positions_for_packed_sequence(plain, Tensor)
    return masking_utils.and_masks(within, masking_utils.packed_sequence_mask_function(Tensor))


def _is_known(given: Callable[..., Any], known: Callable[..., Any]) -> bool:
    """Without building the mask, which takes memory for every score."""
    # The compiler cannot trace a look into a closure.
    return given is known or (not torch.compiler.is_compiling() and _alike(given, known))


def _alike(given: Any, known: Any) -> bool:
    """`known` is a closure over closures, tuples of them and integers. `Tensor` stands for any tensor."""
    if known is Tensor:
        return isinstance(given, Tensor)
    if type(given) is not type(known):
        return False
    if isinstance(known, tuple):
        return len(given) == len(known) and all(map(_alike, given, known))
    if not callable(known):
        return bool(given == known)
    captured = (tuple(cell.cell_contents for cell in one.__closure__ or ()) for one in (given, known))
    return given.__code__ is known.__code__ and _alike(*captured)


class _Check:
    """To choose an attention by a mask's values, the host must wait for them.

    It does for a prompt, as it does for transformers' own masks. It does for a decoding step only once a
    prompt has shown the need. Otherwise the device asserts, which ends the CUDA context if it fails.
    """

    def __init__(self, config: object, queries: int, causal: Alignment | None, device: torch.device) -> None:
        self._config = config
        self._is_in_doubt = id(config) in _IRREGULAR and causal == "bottom_right"
        self._looks = not torch.compiler.is_compiling() and _may_wait(
            device, queries > 1 or self._is_in_doubt
        )

    def passes(self, fits: Tensor, rule: str) -> bool:
        if self._looks:
            return self.foresee(fits)
        if not self._is_in_doubt:
            _assert(fits.all(), rule)
        return not self._is_in_doubt

    def foresee(self, fits: Tensor) -> bool:
        """If they do not, nor may the masks of later decoding steps."""
        if not self._looks or fits.all():
            return True
        if self._config is not None and id(self._config) not in _IRREGULAR:
            _IRREGULAR.add(id(self._config))
            weakref.finalize(self._config, _IRREGULAR.discard, id(self._config))
        return False


def _may_wait(device: torch.device, is_worth_it: bool) -> bool:
    if device.type != "cuda":
        return bool(device.type == "cpu")
    return is_worth_it and not torch.cuda.is_current_stream_capturing()


def _assert(holds: Tensor, rule: str) -> None:
    torch._assert_async(holds, f"Tilewright's attention takes {rule}; change the input, or {WAY_OUT}")
