import importlib.util
import shutil

import pytest

from emulator import cuda
from tests.support.paths import SITE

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
    """A copy of the package that a test may damage."""
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(SITE / "tilewright", tmp_path / "site/tilewright", ignore=ignore)
