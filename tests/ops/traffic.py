"""How many bytes a call moves, and how many of them in 16-byte accesses."""

import re

from emulator.api import hooks
from generator.compile import compiler
from generator.compile.render import render
from generator.compile.toolchain import toolchain_for
from tilewright.runtime import library

_NARROW = r"\.global(?:\.nc)?(?:\.v2\.[busf]32|\.[busf](?:8|16|32|64))\s"


def _without_narrow_accesses(ptx):
    """Such a load gives 0."""
    ptx = re.sub(rf"(@\S+\s+)?\bst{_NARROW}[^;]*;", "", ptx)
    widths = {"%rs": 16, "%rd": 64}
    return re.sub(
        rf"\bld{_NARROW}\s*((%[a-z]+)\d+),[^;]*;",
        lambda load: f"mov.b{widths.get(load[2], 32)} {load[1]}, 0;",
        ptx,
    )


def traffic(device, op, *arguments, **options):
    """The bytes that its one launch reads and writes; then the same with only its widest accesses."""
    op(*arguments, **options)
    (whole,) = hooks().take_launches()
    variant = library.Library(library.shipped().folder).variants_on(device)[whole.kernel]
    ptx = compiler.compile_source(variant.kernel, render(variant.kernel), toolchain_for("13")).ptx
    stripped = _without_narrow_accesses(ptx)
    assert not re.search(rf"\b(ld|st){_NARROW}", stripped)
    variant.read = stripped.encode
    with hooks().options(checks="off"):
        op(*arguments, config=variant, **options)
        (wide,) = hooks().take_launches()
    return [(launch.global_bytes_read, launch.global_bytes_written) for launch in (whole, wide)]
