"""What a quantised module becomes: it holds only packed bytes, and saves and loads its own format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright.core.quantized import Quantized
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.gemm.quantized.on_host import unpacked
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.torch._layers import HALVES, config_of, takes_halves
from tilewright.torch._ops import linear
from tilewright.torch._quantized.formats import Format, Tensors
from tilewright.torch._takeover import Mixin, own_class, set_class, take_over


class Record(NamedTuple):
    """All about one weight but its bytes."""

    format: Format
    packing: Quantized
    blanks: dict[str, Tensor]  # the module's own tensors, on the meta device
    kept: dict[str, Tensor]  # on the host, where no change of the model's dtype reaches them

    def tensors(self, data: Tensor, device: torch.device | str) -> dict[str, Tensor]:
        """A matrix at a time, since a byte for each code of a whole stack would fill a GPU."""
        made = {name: torch.empty(x.shape, dtype=x.dtype, device=device) for name, x in self.blanks.items()}
        for name, x in self.kept.items():
            made[name].copy_(x)
        for index, matrix in enumerate(() if data.is_meta else data):
            parts = unpacked(self.packing, matrix, torch)
            arranged = self.format.arranged(parts, self.blanks[self.format.scales].dtype)
            for name, x in zip(self.format.names, arranged, strict=False):
                made[name].view(torch.uint8).view(len(data), -1)[index] = x.reshape(-1).view(torch.uint8)
        return made


Packed = dict[str, tuple[Record, Tensor]]


def pack(formats: Mapping[str, Format], tensors: Tensors) -> Packed:
    """Changes nothing, and raises if a QuantizedWeight cannot hold them."""
    packed = {}
    for key, format in formats.items():
        own = {name: tensors[name].detach() for name in format.names}
        weight, blanks = format.pack(own), {name: _like(tensors[name], own[name].to("meta")) for name in own}
        kept = {name: own[name].to("cpu", copy=True) for name in format.kept}
        packed[key] = Record(format, weight._dtype, blanks, kept), weight._data
    return packed


def _like(example: Tensor, x: Tensor) -> Tensor:
    return nn.Parameter(x, example.requires_grad) if isinstance(example, nn.Parameter) else x


class QuantizedModule(Mixin):
    """Each weight's bytes are a buffer of integers, which follows the module's device and not its dtype."""

    _tilewright_records: dict[str, Record]

    @classmethod
    def adopt(cls, module: nn.Module, packed: Packed) -> None:
        for key, (record, data) in packed.items():
            for name in record.blanks:
                if hasattr(module, name):
                    delattr(module, name)
            module.register_buffer(f"packed_{key}", data, persistent=False)
        module._tilewright_records = {key: record for key, (record, _) in packed.items()}
        take_over(module, cls)

    def give_back(self) -> None:
        records = vars(self).pop("_tilewright_records")
        set_class(self, own_class(self))
        for key, record in records.items():
            data = getattr(self, f"packed_{key}")
            delattr(self, f"packed_{key}")
            for name, x in record.tensors(data, data.device).items():
                is_parameter = isinstance(record.blanks[name], nn.Parameter)
                register = self.register_parameter if is_parameter else self.register_buffer
                register(name, _like(record.blanks[name], x))

    def quantized(self, key: str) -> QuantizedWeight:
        return QuantizedWeight._over(getattr(self, f"packed_{key}"), self._tilewright_records[key].packing)

    def own_tensors(self, key: str) -> dict[str, Tensor]:
        """On the host, since the GPU may have no room for a second copy of the model."""
        data = getattr(self, f"packed_{key}")
        return self._tilewright_records[key].tensors(data, "meta" if data.is_meta else "cpu")

    def train(self, mode: bool = True) -> Any:
        """The module's own may convert tensors that it no longer has."""
        return nn.Module.train(self, mode)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for key in self._tilewright_records:
            destination.update({prefix + name: x for name, x in self.own_tensors(key).items()})
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        _, _, missing, _, errors = others
        state = dict(state)
        for key, record in self._tilewright_records.items():
            given = {name: state.pop(prefix + name) for name in record.blanks if prefix + name in state}
            missing += [prefix + name for name in record.blanks if name not in given]
            try:
                self._load(key, given)
            except (ShapeError, UnsupportedError) as error:
                errors.append(f"in {prefix.rstrip('.') or 'the model'}, {error}")
        nn.Module._load_from_state_dict(self, state, prefix, *others)

    def _load(self, key: str, given: dict[str, Tensor]) -> None:
        record, data = self._tilewright_records[key], getattr(self, f"packed_{key}")
        for name, x in given.items():
            if x.shape != (shape := record.blanks[name].shape):
                raise ShapeError(f"{name} is {tuple(x.shape)}; it must be {tuple(shape)}")
        if not given or (data.is_meta and len(given) < len(record.blanks)):
            return
        if len(given) < len(record.blanks):
            given = self.own_tensors(key) | given
        device = given[record.format.codes].device if data.is_meta else data.device
        tensors = {name: _like(x, given[name].to(device, x.dtype)) for name, x in record.blanks.items()}
        self._tilewright_records[key], loaded = pack({key: record.format}, tensors)[key]
        if data.is_meta:
            setattr(self, f"packed_{key}", loaded)
        else:  # a captured graph holds the address
            data.copy_(loaded)


class QuantizedLinear(QuantizedModule):
    def forward(self, input: Tensor) -> Tensor:
        bias = getattr(self, "bias", None)
        if takes_halves(input, bias):
            return linear(input, self.quantized("weight"), bias, config=config_of(self))
        values = self._values(torch.float32).to(input.dtype)
        return nn.functional.linear(input, values, None if bias is None else bias.to(input.dtype))

    @property
    def weight(self) -> Tensor:
        """For a model that reads its layer's weight itself. Each read decodes it anew."""
        record = self._tilewright_records["weight"]
        dtype = record.blanks[record.format.scales].dtype
        return self._values(dtype if dtype in HALVES else torch.bfloat16)

    def _values(self, dtype: torch.dtype) -> Tensor:
        weight = self.quantized("weight")
        return torch.ops.tilewright.dequantize(weight._data, dtype, packings=weight._name)
