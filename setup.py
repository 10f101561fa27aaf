"""Compiles the wheel's four small C modules, for Python's stable ABI."""

import platform
import re
import sysconfig
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

from cffi import FFI
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("pkg/tilewright/runtime/native")
HEADERS = [str(path) for path in sorted(NATIVE.glob("*.h"))]
CUDA_INCLUDE = distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
FLAGS = ["-std=gnu11", "-O2", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden"]
STABLE_ABI = ("Py_LIMITED_API", "0x030A0000")
FIRST_GLIBC = {"x86_64": "GLIBC_2.2.5", "aarch64": "GLIBC_2.17"}
# In a cross build, the target's. See generator/dist/platforms.py.
MACHINE = sysconfig.get_platform().removeprefix("linux-")
# Linux on Arm may have pages of 64 KiB, and then loads no segment that is aligned to less.
LINK_FLAGS = ["-Wl,-z,max-page-size=65536"] if MACHINE == "aarch64" else []

# What driver.h and launcher.h use of cuda.h. The compiler fills in each "...".
CUDA_TYPES = """
typedef int... CUresult, CUdevice, CUdeviceptr, cuuint32_t, cuuint64_t;
typedef int... CUdevice_attribute, CUfunction_attribute, CUpointer_attribute, CUjit_option, CUlibraryOption;
typedef int... CUstreamCaptureMode, CUstreamCaptureStatus, CUtensorMapDataType, CUtensorMapInterleave;
typedef int... CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill, CUmemPool_attribute;
typedef ... *CUcontext, *CUstream, *CUevent, *CUlibrary, *CUkernel, *CUfunction, *CUgraph, *CUgraphExec;
typedef ... *CUgraphNode, *CUuserObject, *CUmemoryPool;
typedef ... CUtensorMap, CUlaunchConfig, CUmemPoolProps;
"""
# Every driver exports this older form, which cuda.h no longer declares.
OLDER_PROTOTYPES = """
#include <cudaTypedefs.h>
typeof(*(PFN_cuStreamGetCaptureInfo_v11030)0) cuStreamGetCaptureInfo_v2;
"""
# Of xla.c. Python only hands their addresses to JAX.
XLA_HANDLERS = "void* tw_xla_on_gpu(void* frame);\nvoid* tw_xla_on_host(void* frame);\n"


def cuda_constants() -> str:
    """Declares each constant of cuda.h that the package names, so that none is ever copied by hand."""
    source = "".join(path.read_text() for path in Path("pkg").rglob("*.py"))
    names = sorted(set(re.findall(r"\blib\.(CU(?:DA)?_[A-Za-z0-9_]+)", source)))
    return "".join(f"static const int {name};\n" for name in names)


def prototype_checks(driver_header: str) -> str:
    """The driver is loaded by name, so nothing else would notice a prototype that differs from cuda.h's."""
    return OLDER_PROTOTYPES + "".join(
        f"_Static_assert(__builtin_types_compatible_p(typeof(tw_driver.{name}), typeof(&{name})), "
        f'"{name}");\n'
        for name in re.findall(r"\(\*(cu\w+)\)", driver_header)
    )


def launcher() -> Extension:
    driver = (NATIVE / "driver.h").read_text()
    declarations = driver + "".join((NATIVE / name).read_text() for name in ("launcher.h", "archive.h"))
    declarations += XLA_HANDLERS
    ffi = FFI()
    ffi.cdef(CUDA_TYPES + cuda_constants() + declarations)
    ffi.set_source(
        "tilewright.runtime._launcher",
        f"#include <cuda.h>\n#include <stdbool.h>\n{declarations}{prototype_checks(driver)}",
    )
    bindings = Path("build/native/bindings.c")
    bindings.parent.mkdir(parents=True, exist_ok=True)
    ffi.emit_c_code(str(bindings))
    return extension("_launcher", "launcher.c", "archive.c", "sizes.c", "xla.c", generated=[str(bindings)])


def extension(module: str, *sources: str, generated: Sequence[str] = ()) -> Extension:
    return Extension(
        f"tilewright.runtime.{module}",
        [*generated, *(str(NATIVE / source) for source in sources)],
        depends=HEADERS,
        define_macros=[STABLE_ABI, ("PY_SSIZE_T_CLEAN", None)],
        extra_compile_args=[*FLAGS, "-isystem", str(CUDA_INCLUDE)],
        extra_link_args=LINK_FLAGS,
        libraries=["dl"],
        py_limited_api=True,
    )


class BuildForOtherMachines(build_ext):
    def build_extensions(self) -> None:
        # A Python built as a shared library hands on its own -rpath, a folder of the building machine.
        flags = [flag for flag in self.compiler.linker_so if not flag.startswith(("-Wl,-rpath", "-Wl,-R"))]
        self.compiler.set_executable("linker_so", flags)
        if platform.libc_ver()[0] == "glibc" and (version := FIRST_GLIBC.get(MACHINE)):
            first_libdl = self.stub_libdl(version)
            for module in self.extensions:
                module.extra_objects = [first_libdl]
        super().build_extensions()

    def stub_libdl(self, version: str) -> str:
        """glibc 2.34 gave dlopen a new version. Linking against this asks for the first, which all have."""
        folder = Path(self.build_temp, "stub")
        folder.mkdir(parents=True, exist_ok=True)
        source, script, library = folder / "dl.c", folder / "dl.map", folder / "libdl.so.2"
        source.write_text("void dlopen(void) {}\nvoid dlsym(void) {}\nvoid dlerror(void) {}\n")
        script.write_text(f"{version} {{ global: dl*; local: *; }};\n")
        flags = f"-Wl,-soname,{library.name},--version-script={script}"
        self.spawn([*self.compiler.linker_so, "-fPIC", flags, str(source), "-o", str(library)])
        return str(library)


setup(
    ext_modules=[
        launcher(),
        extension("_repeat", "repeat.c", "reader.c", "sizes.c", "torch_guards.c"),
        extension("_capsules", "capsules.c"),
        extension("_resources", "resources.c", "memory.c", "loans.c"),
    ],
    cmdclass={"build_ext": BuildForOtherMachines},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
