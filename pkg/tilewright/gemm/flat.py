"""The flat argument structs that the headers read, filled from the policies' own."""

from __future__ import annotations

import functools
from dataclasses import make_dataclass
from typing import Any

from tilewright.core.arguments import Address, Arguments, Int64, Pair

_OUTPUT = (
    "m=m n=n out=E.out.address out_type=E.out.type out_row_bytes=E.out.row_bytes "
    "out_col_bytes=E.out.col_bytes "
    "out_inner_bytes=E.out.inner_bytes out_outer_bytes=E.out.outer_bytes bias=E.bias.address "
    "bias_type=E.bias.type bias_byte_stride=E.bias.col_bytes activation=E.activation "
)
_RASTER = (
    "patches=S.tiles S.full_bands patches_per_matrix=S.tiles_per_matrix patches_per_band=S.tiles_per_band "
    "S.band_rows S.last_band_rows S.inner_batches "
)
_WINDOW = "".join(
    f"L.window.{name} "
    for name in ("out_width", "out_height", "stride", "padding", "dilation", "filter_width", "tap_pieces")
)


def _strided(name: str, path: str, **axes: str) -> str:
    return f"{name}={path}.address " + "".join(
        f"{name}_{old}_bytes={path}.{new}_bytes " for old, new in axes.items()
    )


def _rows(name: str, path: str) -> str:
    return _strided(name, path, token="token", choice="choice").replace(
        " ", f" {name}_order={path}.order {name}_top_k={path}.top_k ", 1
    )


def _paths(names: dict[str, str]) -> str:
    scheduler, loader = names.get("scheduler"), names.get("loader")
    if scheduler is None:
        return _OUTPUT + "partial_sums parts=splits vectors vectors_per_row rows inner_batches"
    if scheduler == "GroupArguments":
        return (
            "m n k steps=S.k_blocks S.groups S.ends S.ends_stride S.experts S.positions S.col_tiles "
            f"S.tile_cols L.half_distance E.gated E.clears {_rows('x', 'L.x')}{_rows('out', 'E.out')}"
            "out_col_bytes=E.out.col_bytes out_has_vectors=E.has_vectors bias=E.bias.address "
            "bias_type=E.bias.type bias_expert_bytes=E.bias.row_bytes bias_col_bytes=E.bias.col_bytes "
        ) + (
            "L.weights L.sorted_x"
            if loader == "GroupedTmaArguments"
            else "x_k_bytes=L.x.col_bytes L.weight_rows "
            + _strided("weights", "L.weights", expert="inner", n="row", k="col")
        )
    window = _WINDOW * (loader in ("GatherArguments", "Im2colArguments"))
    maps = "L.a L.b " + ("a_batches=ones b_batches=ones " if window else "L.a_batches L.b_batches ")
    if names["epilogue"] == "StagedArguments":
        a, b = (_strided(x, f"L.{x}", mn="row", k="col", inner="inner", outer="outer") for x in "ab")
        if loader == "GatherArguments":
            window += "L.image_size L.image_chunks L.row_chunks L.pixel_chunks L.channel_bytes "
            a = a.replace("L.a.address", "L.x").replace("L.a.", "L.b.")
        scales = "P.blockwise has_scales " + "".join(
            _strided(x, f"P.{x}", mn="row", k="col") for x in ("scale_a", "scale_b")
        )
        operands = f"k {a}{b}" if loader in ("PointerArguments", "GatherArguments") else maps
        last = "steps=S.k_blocks part_steps=S.split_k_blocks out_has_vectors=E.has_vectors"
        return window + scales * ("product" in names) + operands + _OUTPUT + _RASTER + last
    scales = _strided("scale_a", "P.scale_a", row="row", step="col")
    scales = (scales + _strided("scale_b", "P.scale_b", col="row", step="col") + "P.blockwise ") * (
        "product" in names
    )
    if scheduler == "RasterArguments":
        first = f"part_steps=S.split_k_blocks {window}" if window else scales
        return first + _RASTER + _OUTPUT + maps + "c=E.map E.route steps=S.k_blocks"
    last = (
        "S.splits S.tiles_across S.tiles_along S.inner_batches S.rows_across steps=S.k_blocks S.longer_splits"
    )
    return scales + _OUTPUT + maps + last


@functools.cache
def flat_type(nested: Any) -> Any:
    paths, fields = [], []
    for entry in _paths({field.name: field.c_type for field in nested.layout().fields}).split():
        name, _, path = entry.rpartition("=")
        first, *rest = path.split(".")
        steps = [{"S": "scheduler", "L": "loader", "P": "product", "E": "epilogue"}.get(first, first), *rest]
        kind: Any = {"ones": Pair, "has_scales": int}.get(path)
        if not kind:
            kind = nested
            for step in steps:
                kind = next(field.type for field in kind.layout().fields if field.name == step)
        paths.append(steps)
        fields.append(
            (name or steps[-1], int if kind not in (Address, Int64) and issubclass(kind, int) else kind)
        )
    return make_dataclass("Flat", fields, bases=(Arguments,), frozen=True, namespace={"paths": paths})


def flat(nested: Any) -> Any:
    def value(steps: list[str]) -> Any:
        if steps[0] in ("ones", "has_scales"):
            return Pair(1, 1) if steps[0] == "ones" else nested.k > 0
        return functools.reduce(lambda found, step: found and getattr(found, step), steps, nested)

    kind = flat_type(nested.__class__)
    return kind(*map(value, kind.paths))
