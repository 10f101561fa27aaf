"""The types in the signatures of the public functions."""

from __future__ import annotations

from typing import Any, Literal, Protocol, TypeAlias


class SupportsDLPack(Protocol):
    """tw.Tensor, and the arrays of torch, CuPy, JAX and NumPy."""

    def __dlpack__(self, *arguments: Any, **keywords: Any) -> object: ...


class SupportsCudaArrayInterface(Protocol):
    """Numba's device arrays, for example."""

    @property
    def __cuda_array_interface__(self) -> object: ...


class SupportsArrayInterface(Protocol):
    """NumPy's scalars, which lack DLPack."""

    @property
    def __array_interface__(self) -> object: ...


# An operand, or `out`.
ArrayLike: TypeAlias = SupportsDLPack | SupportsCudaArrayInterface | SupportsArrayInterface
# A result. Its class depends on the classes and the device of all the operands, which no checker can follow.
AnyArray: TypeAlias = Any
# A name such as "bfloat16", or the dtype object of NumPy, torch, CuPy or JAX.
DTypeLike: TypeAlias = object
# A handle, a stream of torch, CuPy or cuda-python, or any object with __cuda_stream__.
StreamLike: TypeAlias = object

# Signatures pair these with `str`, so that a choice read from a configuration file passes a checker too.
Activation: TypeAlias = Literal["relu", "gelu", "gelu_tanh", "silu"]
Precision: TypeAlias = Literal["strict", "tf32", "fp8"]
Padding: TypeAlias = Literal["valid", "same"]
