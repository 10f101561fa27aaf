"""Loading cubins and PTX, as modules and as libraries."""

import random

import pytest
from cuda.bindings import driver as cu

from tests.emulator.driver.client import (
    cubin,
    fails,
    in_thread,
    launch,
    load_function,
    load_kernel,
    new_stream,
    new_word,
    ok,
    ptx,
    read,
    start,
    status,
    use_device,
)

Attribute = cu.CUfunction_attribute
DYNAMIC_SHARED = Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
GPUS = ["a100", "l40s", "h100", "b200", "thor", "rtx5090"]


@pytest.mark.parametrize("toolkit", [12, 13])
def test_a_cubin_runs_and_tells_its_registers(toolkit):
    start()
    function, word = load_function(cubin(toolkit=toolkit)), new_word(1)
    ok(launch(function, word, 2))
    assert read(word) == [3]
    assert 4 <= ok(cu.cuFuncGetAttribute(Attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function)) <= 16


@pytest.mark.parametrize(
    ("form", "target", "runs_on"),
    [
        (cubin, "sm_80", ["a100", "l40s"]),
        (cubin, "sm_89", ["l40s"]),
        (cubin, "sm_90a", ["h100"]),
        (cubin, "sm_100f", ["b200"]),
        (ptx, "sm_89", GPUS[1:]),
        (ptx, "sm_90a", ["h100"]),
        (ptx, "sm_120f", ["rtx5090"]),
    ],
)
def test_architectures(form, target, runs_on):
    start(gpus=",".join(GPUS))
    image = form(target)
    kernel = load_kernel(image)
    refusal = "NO_BINARY_FOR_GPU" if form is cubin else "INVALID_PTX"
    for ordinal, gpu in enumerate(GPUS):
        use_device(ordinal)
        expected = "SUCCESS" if gpu in runs_on else refusal
        fails(cu.cuModuleLoadData(image), expected)
        fails(cu.cuKernelGetFunction(kernel), expected)


def test_an_old_driver_refuses_a_newer_toolkits_cubin():
    start(gpus="h100,b200", driver_version=12090)
    fails(cu.cuModuleLoadData(cubin(toolkit=13)), "INVALID_IMAGE", "from CUDA 13")
    ok(cu.cuModuleLoadData(cubin(toolkit=12)))
    use_device(1)
    ok(cu.cuModuleLoadData(cubin("sm_100f", toolkit=12)))


def test_images_that_cannot_run():
    start()
    fails(cu.cuModuleLoadData(cubin(flags=())), "INVALID_IMAGE", "ptxas -lineinfo")
    fails(cu.cuModuleLoadData(b"not PTX at all"), "INVALID_PTX")
    fails(cu.cuModuleLoadData(b"\x50\xed\x55\xba" + bytes(64)), "NOT_SUPPORTED", "fat binaries")
    fails(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(ptx())), b"subtract"), "NOT_FOUND")


def test_loading_from_a_file(tmp_path):
    start()
    path = tmp_path / "add.cubin"
    fails(cu.cuModuleLoad(bytes(path)), "FILE_NOT_FOUND")
    path.write_bytes(cubin())
    ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoad(bytes(path))), b"add"))
    ok(cu.cuLibraryGetKernel(ok(cu.cuLibraryLoadFromFile(bytes(path), [], [], 0, [], [], 0)), b"add"))


def test_damaged_cubins_never_crash():
    start()
    image, draw, outcomes = cubin(), random.Random(0), set()
    for _ in range(1000):
        damaged = bytearray(image[: draw.choice([len(image), draw.randrange(64, len(image))])])
        for _ in range(draw.randrange(8)):
            damaged[draw.randrange(4, draw.choice([64, len(damaged)]))] = draw.randrange(256)
        outcomes.add(status(cu.cuModuleLoadData(bytes(damaged))))
    assert {"SUCCESS", "INVALID_IMAGE"} <= outcomes
    assert outcomes <= {"SUCCESS", "INVALID_IMAGE", "INVALID_PTX", "NO_BINARY_FOR_GPU"}


def test_a_library_kernel_runs_in_its_streams_context():
    start(gpus="h100,a100")
    kernel = load_kernel()
    use_device(1)
    word, stream = new_word(0), new_stream()
    use_device(0)
    ok(in_thread(lambda: launch(kernel, word, 4, stream=stream)))
    fails(in_thread(lambda: launch(kernel, word)), "INVALID_CONTEXT")
    assert read(word, stream=stream) == [4]


def test_a_kernels_attributes_are_per_device_and_a_functions_override_them():
    start(gpus="h100,h100", execute=0)
    kernel = load_kernel()
    function = ok(cu.cuKernelGetFunction(kernel))
    ok(cu.cuKernelSetAttribute(DYNAMIC_SHARED, 100_000, kernel, 0))
    ok(launch(function, shared=100_000))
    ok(cu.cuFuncSetAttribute(function, DYNAMIC_SHARED, 50_000))
    fails(launch(kernel, shared=100_000), "INVALID_VALUE")
    assert ok(cu.cuKernelGetAttribute(DYNAMIC_SHARED, kernel, 0)) == 100_000
    use_device(1)
    fails(launch(kernel, shared=50_000), "INVALID_VALUE")


def test_unloading_spares_pending_launches_and_ends_the_handles():
    start()
    module, word = ok(cu.cuModuleLoadData(ptx())), new_word(0)
    function = ok(cu.cuModuleGetFunction(module, b"add"))
    ok(launch(function, word))
    ok(cu.cuModuleUnload(module))
    fails(launch(function, word), "INVALID_HANDLE")
    assert read(word) == [1]
