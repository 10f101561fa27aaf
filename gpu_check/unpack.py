"""The bundle's __main__: unpacks it into a scratch folder, and runs the check there.

It runs before anything is installed, so it imports only the standard library.
"""

from __future__ import annotations

import importlib.util
import sys
import tempfile
import zipfile
from pathlib import Path

# Where tests/conftest.py looks for the package.
SITE = "build/test/site"
WHEELS = "wheels"


def install(wheels: Path, site: Path) -> None:
    """Ours always; another only if the machine lacks it, since its own suits its frameworks."""
    ours = f"cp{sys.version_info.major}{sys.version_info.minor}"
    for package in sorted({wheel.name.partition("-")[0] for wheel in wheels.glob("*.whl")}):
        if package != "tilewright" and importlib.util.find_spec(package):
            continue
        offered = sorted(wheels.glob(f"{package}-*.whl"))
        fitting = [wheel for wheel in offered if wheel.name.split("-")[-2] in (ours, "abi3", "none")]
        if not fitting:
            sys.exit(f"error: the bundle has no {package} for this Python: install it, or use Python 3.12")
        with zipfile.ZipFile(fitting[-1]) as archive:
            archive.extractall(site)


def main() -> int:
    if importlib.util.find_spec("numpy") is None:
        sys.exit(f"error: {sys.executable} has no NumPy: run the bundle with the Python that has torch")
    with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
        root = Path(scratch)
        with zipfile.ZipFile(Path(__file__).parent) as bundle:
            bundle.extractall(root)
        install(root / WHEELS, root / SITE)
        sys.path[:1] = [str(root / SITE), scratch]
        importlib.invalidate_caches()
        from gpu_check import run

        return run.main()


if __name__ == "__main__":
    sys.exit(main())
