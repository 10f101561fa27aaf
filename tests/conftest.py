"""The tests run on a GPU if the kernels can, and otherwise on the emulator. REQUIRE_GPU=1 forbids that."""

import ctypes
import functools
import os
import subprocess
import sys

import pytest

from emulator import api
from tests.support import sitecustomize  # noqa: F401  (this process began before the package was on its path)
from tests.support.paths import ROOT, SITE

# Few SMs, so that small problems have more tiles than SMs.
EMULATED_GPUS = "h100:4,a100:4,l40s:4,rtx5090:4,b200:4,thor:4"
# These run the source of those others, so beside them they take only the tests that ask for them.
REPEATS = {"sm_110f": {"sm_100f"}, "sm_89": {"sm_80"}, "sm_120f": {"sm_80", "sm_90a"}}


def why_no_gpu():
    """Asked in another process, since one that has failed to find a driver does not look again."""
    probe = (
        "from tilewright.runtime import library; from tilewright.runtime.cuda.device import get_device; "
        "import tilewright; tilewright.is_available() or library.shipped().variants_on(get_device(0))"
    )
    child = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if child.returncode:
        return child.stderr.strip().rpartition("\n")[2] or f"the driver ended with status {child.returncode}"
    return None


def pytest_configure():
    sys.path.insert(0, str(SITE))
    callers = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(SITE), str(ROOT), *callers]))
    obstacle = why_no_gpu()
    if os.environ.get("REQUIRE_GPU", "0") not in ("", "0"):
        if obstacle or api.hooks():
            raise pytest.UsageError(
                f"REQUIRE_GPU is set, but {obstacle or 'the driver here is the emulator'}"
            )
    elif obstacle:
        os.environ.update(api.environment(gpus=EMULATED_GPUS))
        # The search path was fixed when the process began, but a library that is loaded is found by name.
        ctypes.CDLL(str(api.LIBRARY))


def pytest_report_header():
    return f"kernels run on {'the emulator' if api.hooks() else 'a GPU'}"


@pytest.fixture
def emulator():
    """The emulator's hooks, for what no GPU can show."""
    hooks = api.hooks()
    if hooks is None:
        pytest.skip("needs the emulator")
    hooks.take_launches()
    return hooks


@pytest.fixture(autouse=True)
def _lift_faults():
    """As on a GPU, a fault would otherwise fail every later test too."""
    yield
    if "tilewright.runtime.cuda.driver" in sys.modules and (hooks := api.hooks()):
        hooks.take_fault()


@functools.cache
def devices_by_arch():
    """The first device that runs each shipped architecture."""
    from tilewright.runtime import library
    from tilewright.runtime.cuda.device import device_count, get_device

    shipped, found = library.shipped(), {}
    for device in map(get_device, range(device_count())):
        if any(arch.runs_on(device.gpu.capability) for arch in shipped.archs):
            found.setdefault(shipped.arch_for(device.gpu).name, device)
    return found


@pytest.fixture
def hopper():
    """For a test that needs device 0 to be a Hopper."""
    if getattr(devices_by_arch().get("sm_90a"), "ordinal", None) != 0:
        pytest.skip("needs a Hopper GPU")


def pytest_collection_modifyitems(items):
    """One test runs all those that need torch. Were it last, the other workers would wait for it."""
    items.sort(key=lambda item: item.name != "test_with_real_torch")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        archs = devices_by_arch()
        marked = metafunc.definition.get_closest_marker
        wanted = REPEATS if marked("every_device") else ["sm_120f"] if marked("also_on_rtx") else []
        repeats = [arch for arch, others in REPEATS.items() if others <= archs.keys() and arch not in wanted]
        marks = dict.fromkeys(repeats, pytest.mark.exhaustive)
        metafunc.parametrize(
            "device", [pytest.param(arch, marks=marks.get(arch, [])) for arch in archs], indirect=True
        )


@pytest.fixture
def device(request):
    """A test that asks for this runs on one device of each architecture. Its number is `device.ordinal`."""
    return devices_by_arch()[request.param]
