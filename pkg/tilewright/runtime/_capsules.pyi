def describe(
    capsule: object,
) -> tuple[int, tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None, bool]:
    """Address, (type code, bits, lanes), shape, strides and whether the array is read-only."""

def export(
    owner: object,
    address: int,
    device: int,
    type_code: int,
    type_bits: int,
    shape_and_strides: tuple[int, ...],
    versioned: bool,
    read_only: bool,
) -> object: ...
