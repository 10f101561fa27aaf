"""From a checkpoint's tensors to a QuantizedWeight, and back to the very same bits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tilewright.core.quantized import NIBBLE_ORDER
from tilewright.gemm.quantized.on_host import Sections
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.quantized_weight.checkpoints import GPTQ_V1_OFFSET, MX_GROUP

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Format(ABC):
    """How a module stores one matrix, or one stack of them. The fields name its tensors."""

    codes: str
    scales: str
    zeros: str | None = None
    other: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.codes, self.scales, self.zeros, self.other) if name]

    @property
    def kept(self) -> list[str]:
        """The small tensors that the packed bytes cannot give back."""
        return [self.other] if self.other else []

    @abstractmethod
    def pack(self, tensors: Tensors) -> QuantizedWeight: ...

    def arranged(self, parts: Sections, scale_dtype: torch.dtype) -> tuple[Tensor, ...]:
        """One matrix's codes, scales and zeros, with their bytes in the checkpoint's order."""
        return _in_pairs(parts.codes), parts.scales


class CompressedInt4(Format):
    def pack(self, tensors: Tensors) -> QuantizedWeight:
        return QuantizedWeight.from_compressed_tensors(*(tensors[name] for name in self.names))

    def arranged(self, parts: Sections, scale_dtype: torch.dtype) -> tuple[Tensor, ...]:
        zeros = () if parts.zeros is None else (_in_words(parts.zeros.T).T,)
        return *super().arranged(parts, scale_dtype), *zeros


class CompressedNvfp4(Format):
    def pack(self, tensors: Tensors) -> QuantizedWeight:
        codes, scales, divisor = (tensors[name] for name in self.names)
        return QuantizedWeight.from_nvfp4(codes, scales, 1 / divisor.float())


class Mxfp4(Format):
    """A row's codes may be in blocks or not, and signed or not."""

    def pack(self, tensors: Tensors) -> QuantizedWeight:
        codes, scales = tensors[self.codes].view(torch.uint8), tensors[self.scales]
        if codes.dim() == scales.dim() and codes.shape[-1] % (MX_GROUP // 2) == 0:
            codes = codes.unflatten(-1, (-1, MX_GROUP // 2))
        return QuantizedWeight.from_mxfp4(codes, scales)


class Fp8(Format):
    @property
    def kept(self) -> list[str]:
        return [self.scales]

    def pack(self, tensors: Tensors) -> QuantizedWeight:
        return QuantizedWeight.from_fp8(tensors[self.codes], self.scales_in(tensors))

    def scales_in(self, tensors: Tensors) -> Tensor:
        return tensors[self.scales]

    def arranged(self, parts: Sections, scale_dtype: torch.dtype) -> tuple[Tensor, ...]:
        return (parts.codes,)


class Fp8ByColumns(Fp8):
    def scales_in(self, tensors: Tensors) -> Tensor:
        return tensors[self.scales].mT


class Fp8ByProjections(Fp8):
    """An expert has one scale, or one for its gate and one for up."""

    def scales_in(self, tensors: Tensors) -> Tensor:
        scales = tensors[self.scales].reshape(len(tensors[self.codes]), -1, 1)
        return scales.repeat_interleave(tensors[self.codes].shape[1] // scales.shape[1], 1)


class Awq(Format):
    def pack(self, tensors: Tensors) -> QuantizedWeight:
        codes, scales, zeros = (tensors[name] for name in self.names)
        return QuantizedWeight.from_awq(codes, zeros, scales)

    def arranged(self, parts: Sections, scale_dtype: torch.dtype) -> tuple[Tensor, ...]:
        codes, zeros = (_in_words(x.T, NIBBLE_ORDER) for x in (parts.codes, parts.zeros))
        return codes, parts.scales.contiguous().view(scale_dtype).T, zeros


@dataclass(frozen=True)
class Gptq(Format):
    v2: bool = False

    def pack(self, tensors: Tensors) -> QuantizedWeight:
        codes, scales, zeros, *g_idx = (tensors[name] for name in self.names)
        return QuantizedWeight.from_gptq(codes, zeros, scales, *g_idx, v2=self.v2)

    def arranged(self, parts: Sections, scale_dtype: torch.dtype) -> tuple[Tensor, ...]:
        zeros = _in_words(parts.zeros.T) - (0 if self.v2 else GPTQ_V1_OFFSET)
        return _in_words(parts.codes).T, parts.scales.contiguous().view(scale_dtype).T, zeros


def _in_pairs(nibbles: Tensor) -> Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _in_words(nibbles: Tensor, order: tuple[int, ...] = tuple(range(8))) -> Tensor:
    eights = functional.pad(nibbles, (0, -nibbles.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return _in_pairs(eights[..., list(order)]).reshape(-1).view(torch.int32).view(len(nibbles), -1)
