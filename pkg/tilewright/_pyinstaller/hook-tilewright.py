"""What a frozen program needs, and PyInstaller cannot see from its imports."""

from __future__ import annotations

from PyInstaller.utils.hooks import collect_data_files, collect_submodules

# The C module imports cffi's back end, and the manifest names each kernel's class by its module.
hiddenimports = [
    "_cffi_backend",
    "tilewright.aliases",
    "tilewright.contrib",
    *(name for part in ("ops", "gemm", "runtime") for name in collect_submodules(f"tilewright.{part}")),
]
# The ops of KERNELS= lie among the cubins, as source. tilewright.jax reads the C headers.
datas = collect_data_files("tilewright", include_py_files=True, includes=["cubins", "*.txt", "**/*.h"])
