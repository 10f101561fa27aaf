"""`make wheel PLATFORM=`: compiles the C modules for another processor. The cubins serve any host.

make runs this file first, so that a missing compiler stops it before the kernels are built.
"""

from __future__ import annotations

import platform
import shutil
import sys
import sysconfig
from pathlib import Path

from generator import BuildError

# As `uname -m` names them, each with Debian's and Ubuntu's package of its cross compiler.
CROSS_PACKAGES = {"aarch64": "gcc-aarch64-linux-gnu", "x86_64": "gcc-x86-64-linux-gnu"}


def is_native(machine: str) -> bool:
    return machine in ("", platform.machine())


def cross_compiler(machine: str) -> str:
    if machine not in CROSS_PACKAGES:
        raise BuildError(f"PLATFORM is {machine!r}; it must be {' or '.join(CROSS_PACKAGES)}")
    if not shutil.which(compiler := f"{machine}-linux-gnu-gcc"):
        raise BuildError(
            f"PLATFORM={machine} needs {compiler}: on Debian or Ubuntu, install it with "
            f"`apt-get install {CROSS_PACKAGES[machine]}`"
        )
    return compiler


def variables_for(machine: str, scratch: Path) -> dict[str, str]:
    """What makes setuptools build for that processor, without this Python's own flags.

    It keeps this Python's headers. Both processors are 64-bit and little-endian, so the stable ABI is the same.
    """
    if is_native(machine):
        return {}
    compiler = cross_compiler(machine)
    # Debian's pyconfig.h only includes the one in a folder that is named after the target.
    header = f"python{sysconfig.get_python_version()}/pyconfig.h"
    stand_in = scratch / f"{machine}-linux-gnu/{header}"
    stand_in.parent.mkdir(parents=True)
    stand_in.write_text(f"#include <{platform.machine()}-linux-gnu/{header}>\n")
    return {
        "_PYTHON_HOST_PLATFORM": f"linux-{machine}",
        "CC": compiler,
        "LDSHARED": f"{compiler} -shared",
        "CFLAGS": "-DNDEBUG",
        "CPPFLAGS": "",
        "LDFLAGS": "",
        "CPATH": str(scratch),
    }


if __name__ == "__main__":
    try:
        if not is_native(sys.argv[1]):
            cross_compiler(sys.argv[1])
    except BuildError as error:
        sys.exit(f"error: {error}")
