"""What `make bench-host` compares with Triton."""

from benchmarks.host import loops
from tilewright.runtime import library


def test_every_architecture_has_loops_to_compare():
    shipped = library.shipped()
    for arch in shipped.archs:
        kernels = (variant.kernel for variant in shipped.variants(arch).values())
        geometries = [loops.geometry_of(kernel) for kernel in kernels if loops._is_comparable(kernel)]
        assert geometries and all(geometry.stages >= 2 for geometry in geometries)
