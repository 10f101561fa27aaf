"""Element types, and the names that frameworks give them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tilewright.errors import UnsupportedError


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    short: str  # as PTX spells it, and so variant names too
    bits: int
    dlpack_code: int
    typestr: str | None  # for __cuda_array_interface__, which cannot name them all
    fraction_bits: int | None = None  # of floating-point types

    @cached_property
    def size(self) -> int:
        """In bytes. A type that is narrower has none: count its bits."""
        if self.bits % 8:
            raise UnsupportedError(f"an element of {self.name} is not a whole number of bytes")
        return self.bits // 8

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return as_dtype, (self.name,)


FLOAT16 = DType("float16", "f16", 16, 2, "<f2", 10)
BFLOAT16 = DType("bfloat16", "bf16", 16, 4, None, 7)
FLOAT32 = DType("float32", "f32", 32, 2, "<f4", 23)
FLOAT8_E4M3 = DType("float8_e4m3fn", "e4m3", 8, 10, None, 3)
# A power of two, for scales. Byte b is 2^(b - 127), and 255 is NaN.
FLOAT8_E8M0 = DType("float8_e8m0fnu", "ue8m0", 8, 14, None, 0)
UINT8 = DType("uint8", "u8", 8, 1, "|u1")
INT32 = DType("int32", "s32", 32, 0, "<i4")
INT64 = DType("int64", "s64", 64, 0, "<i8")

HALF_DTYPES = (FLOAT16, BFLOAT16)
FLOAT_DTYPES = (FLOAT16, BFLOAT16, FLOAT32)

DTYPES = (
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT8_E4M3,
    DType("float8_e5m2", "e5m2", 8, 12, None, 2),
    FLOAT8_E8M0,
    DType("float64", "f64", 64, 2, "<f8", 52),
    DType("bool", "pred", 8, 6, "|b1"),
    DType("int8", "s8", 8, 0, "|i1"),
    UINT8,
    DType("int16", "s16", 16, 0, "<i2"),
    INT32,
    INT64,
    *(DType(f"uint{8 * size}", f"u{8 * size}", 8 * size, 1, f"<u{size}") for size in (2, 4, 8)),
)

_BY_NAME = {
    **{dtype.name: dtype for dtype in DTYPES},
    **{dtype.short: dtype for dtype in (FLOAT16, BFLOAT16, FLOAT32, FLOAT8_E4M3)},
    "fp16": FLOAT16,
    "half": FLOAT16,
    "fp32": FLOAT32,
    "fp8": FLOAT8_E4M3,
}


def as_dtype(dtype: object) -> DType:
    """From a name, or from NumPy's, torch's, CuPy's or JAX's own object."""
    if isinstance(dtype, DType):
        return dtype
    if type(dtype) is str and dtype in _BY_NAME:
        return _BY_NAME[dtype]
    spelling = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or dtype
    found = _BY_NAME.get(str(spelling).rpartition(".")[2].lower())
    if found is None:
        raise UnsupportedError(f"dtype {dtype!r} is none of {', '.join(known.name for known in DTYPES)}")
    return found


def from_dlpack(code: int, bits: int, lanes: int) -> DType:
    for dtype in DTYPES:
        if (code, bits, lanes) == (dtype.dlpack_code, dtype.bits, 1):
            return dtype
    raise UnsupportedError(f"DLPack dtype (code {code}, {bits} bits, {lanes} lanes) is not supported")


def from_typestr(typestr: str) -> DType:
    for dtype in DTYPES:
        if typestr == dtype.typestr:
            return dtype
    raise UnsupportedError(f"dtype {typestr!r} is not supported; bfloat16 and fp8 arrays need DLPack")
