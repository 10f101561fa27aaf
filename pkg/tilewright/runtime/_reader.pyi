def read_call(readers: dict[type, object], arrays: tuple[object, ...]) -> tuple[bytes | None, bytes, int]:
    """The call's signature (None if an array needs the slow path), its addresses and the current stream.

    `readers` maps tw.Tensor to None, and a type with DLPack's exchange API to that capsule and its `is_neg`.
    """
