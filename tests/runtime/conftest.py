import importlib.util

import pytest

from emulator import cuda

# test_frameworks.py runs these in the environment that has torch and JAX.
collect_ignore = [] if importlib.util.find_spec("torch") else ["frameworks"]


@pytest.fixture
def stream():
    created = cuda.Stream()
    yield created
    created.synchronize()
    created.destroy()


@pytest.fixture(scope="session")
def axpy(tmp_path_factory):
    from tests.runtime import toy
    from tilewright.runtime import library
    from tilewright.runtime.cuda.device import get_device

    return toy.build(tmp_path_factory.mktemp("toy"), library.shipped().arch_for(get_device(0).gpu))


@pytest.fixture
def installed(tmp_path):
    """A copy of the package that a test may damage, with the kernels for `ones @ ones` in float16."""
    from tests.runtime.support import hopper_matmul_kernels
    from tests.support.cubins import install_package

    return install_package(tmp_path / "site", hopper_matmul_kernels())
