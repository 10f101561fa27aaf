"""The bundle's __main__: unpacks it, and runs the check there.

It runs before anything is installed, so it imports only the standard library.
"""

from __future__ import annotations

import hashlib
import importlib.util
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

# Where tests/conftest.py looks for the package.
SITE = "build/test/site"
WHEELS = "wheels"
MODULES = {"pyelftools": "elftools"}  # where a package's name is not its module's


def install(wheels: Path, site: Path) -> None:
    """Ours always; another only if the machine lacks it, since its own suits its frameworks."""
    ours = f"cp{sys.version_info.major}{sys.version_info.minor}"
    for package in sorted({wheel.name.partition("-")[0] for wheel in wheels.glob("*.whl")}):
        if package != "tilewright" and importlib.util.find_spec(MODULES.get(package, package)):
            continue
        offered = sorted(wheels.glob(f"{package}-*.whl"))
        fitting = [wheel for wheel in offered if wheel.name.split("-")[-2] in (ours, "abi3", "none")]
        if not fitting:
            sys.exit(f"error: the bundle has no {package} for this Python: install it, or use Python 3.12")
        with zipfile.ZipFile(fitting[-1]) as archive:
            archive.extractall(site)


def checkout_around(bundle: Path) -> Path | None:
    """The checkout that has the bundle in its root or in its build/."""
    return next((one for one in bundle.parents[:2] if (one / "gpu_check/unpack.py").exists()), None)


def unpack(bundle: Path, home: Path) -> Path:
    """Into a folder of `home`, unless this Python has unpacked this very bundle there before."""
    root = home / hashlib.sha256(sys.executable.encode() + bundle.read_bytes()).hexdigest()[:12]
    if not (root / ".unpacked").exists():
        shutil.rmtree(home, ignore_errors=True)
        with zipfile.ZipFile(bundle) as archive:
            archive.extractall(root)
        install(root / WHEELS, root / SITE)
        (root / ".unpacked").touch()
    return root


def main() -> int:
    for module in (module for module in ("numpy", "jinja2") if not importlib.util.find_spec(module)):
        sys.exit(f"error: {sys.executable} has no {module}: run the bundle with the Python that has torch")
    bundle = Path(__file__).parent.absolute()
    checkout = checkout_around(bundle)
    with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
        root = unpack(bundle, checkout / "build/unpacked" if checkout else Path(scratch))
        sys.path[:1] = [str(root / SITE), str(root)]
        importlib.invalidate_caches()
        from gpu_check import run

        return run.main(checkout)


if __name__ == "__main__":
    sys.exit(main())
