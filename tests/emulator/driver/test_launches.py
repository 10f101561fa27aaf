"""The limits on a launch, occupancy, and the records that tests read."""

import ctypes
import struct

import pytest
from cuda.bindings import driver as cu

from emulator.api import hooks
from tests.emulator.driver.client import (
    configure,
    cubin,
    fails,
    launch,
    load_function,
    new_word,
    ok,
    ptx,
    read,
    start,
)

Attribute = cu.CUfunction_attribute
DYNAMIC_SHARED = Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
KIB = 1024


@pytest.mark.parametrize(
    ("allowed", "refused", "error"),
    [
        ({"grid": (1, 1, 1)}, {"grid": (1, 0, 1)}, "INVALID_VALUE"),
        ({"grid": (2**31 - 1, 1, 1)}, {"grid": (2**31, 1, 1)}, "INVALID_VALUE"),
        ({"grid": (1, 65535, 1)}, {"grid": (1, 65536, 1)}, "INVALID_VALUE"),
        ({"grid": (1, 1, 65535)}, {"grid": (1, 1, 65536)}, "INVALID_VALUE"),
        ({"block": (32, 32, 1)}, {"block": (33, 32, 1)}, "INVALID_VALUE"),
        ({"block": (1, 1, 64)}, {"block": (1, 1, 65)}, "INVALID_VALUE"),
        ({"shared": 48 * KIB}, {"shared": 48 * KIB + 1}, "INVALID_VALUE"),
        ({"grid": (4, 1, 1), "cluster": (2, 1, 1)}, {"grid": (3, 1, 1)}, "INVALID_CLUSTER_SIZE"),
        ({"grid": (4, 4, 1), "cluster": (4, 2, 1)}, {"cluster": (4, 4, 1)}, "INVALID_CLUSTER_SIZE"),
        ({"cluster": (1, 1, 1)}, {"cluster": (0, 1, 1)}, "INVALID_CLUSTER_SIZE"),
    ],
)
def test_each_limit_at_its_edge(allowed, refused, error):
    start(execute=0)
    function = load_function()
    ok(launch(function, **allowed))
    fails(launch(function, **(allowed | refused)), error, "add: ")


@pytest.mark.parametrize(
    ("directive", "allowed", "refused", "error"),
    [
        (".maxntid 128, 1, 1", {"block": (64, 2, 1)}, {"block": (129, 1, 1)}, "INVALID_VALUE"),
        (".reqntid 128, 1, 1", {"block": (128, 1, 1)}, {"block": (64, 2, 1)}, "INVALID_VALUE"),
        (".reqnctapercluster 2, 1, 1", {"grid": (4, 1, 1)}, {"cluster": (4, 1, 1)}, "INVALID_CLUSTER_SIZE"),
        (".reqnctapercluster 2, 1, 1", {"grid": (4, 1, 1)}, {"grid": (3, 1, 1)}, "INVALID_CLUSTER_SIZE"),
    ],
)
def test_what_a_kernel_requires(directive, allowed, refused, error):
    start(execute=0)
    function = load_function(ptx("sm_90a", directive))
    ok(launch(function, **allowed))
    fails(launch(function, **(allowed | refused)), error)


def test_registers_limit_the_block():
    start(execute=0)
    # A kernel that reallocates registers starts with all that .maxnreg allows.
    function = load_function(cubin(directives=".maxnreg 168", body="setmaxnreg.dec.sync.aligned.u32 40;"))
    assert ok(cu.cuFuncGetAttribute(Attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)) == 384
    ok(launch(function, block=(384, 1, 1)))
    fails(launch(function, block=(416, 1, 1)), "LAUNCH_OUT_OF_RESOURCES", "168 registers")


@pytest.mark.parametrize(("gpu", "limit"), [("h100", 227 * KIB), ("l40s", 99 * KIB)])
def test_opting_in_to_shared_memory_counts_the_static(gpu, limit):
    start(gpus=gpu, execute=0)
    function = load_function(ptx(body=".shared .align 4 .b8 fixed[1024]; st.shared.u32 [fixed], 0;"))
    fails(launch(function, shared=47 * KIB + 1), "INVALID_VALUE", "opted in")
    fails(cu.cuFuncSetAttribute(function, DYNAMIC_SHARED, limit - KIB + 1), "INVALID_VALUE")
    ok(cu.cuFuncSetAttribute(function, DYNAMIC_SHARED, limit - KIB))
    ok(launch(function, shared=limit - KIB))


def test_sixteen_blocks_a_cluster_need_an_opt_in():
    start(execute=0)
    function = load_function()
    ok(cu.cuFuncSetAttribute(function, Attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
    ok(launch(function, grid=(16, 1, 1), cluster=(16, 1, 1)))
    fails(launch(function, grid=(17, 1, 1), cluster=(17, 1, 1)), "INVALID_CLUSTER_SIZE")


def test_no_clusters_before_hopper():
    start(gpus="a100", execute=0)
    fails(launch(load_function(), grid=(2, 1, 1), cluster=(2, 1, 1)), "INVALID_CLUSTER_SIZE")


@pytest.mark.parametrize(
    ("gpu", "by_size"),
    [
        ("h100", [132, 66, 39, 30, 22, 17, 15, 15]),
        ("b200", [148, 74, 45, 33, 26, 22, 15, 15]),
        ("h100:20", [20, 10, 6, 4, 4, 2, 2, 2]),
    ],
)
def test_occupancy(gpu, by_size):
    start(gpus=gpu)
    function = load_function()
    ok(cu.cuFuncSetAttribute(function, DYNAMIC_SHARED, 200 * KIB))

    def blocks(threads, shared):
        return ok(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared))

    def clusters(size):
        config = configure(grid=(size, 1, 1), cluster=(size, 1, 1), shared=200 * KIB)
        return ok(cu.cuOccupancyMaxActiveClusters(function, config))

    assert [blocks(32, 0), blocks(384, 0), blocks(32, 113 * KIB), blocks(32, 114 * KIB)] == [32, 5, 2, 1]
    assert [clusters(size) for size in range(1, 9)] == by_size
    fails(cu.cuOccupancyMaxActiveClusters(function, configure()), "INVALID_CLUSTER_SIZE")


def test_parameters_in_one_buffer():
    start()
    function, word = load_function(), new_word(1)

    def launch_with(parameters):
        size = ctypes.c_size_t(len(parameters))
        buffer = ctypes.create_string_buffer(parameters)
        extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
        return cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, 0, ctypes.addressof(extra))

    ok(launch_with(struct.pack("QI", word, 8)))
    assert read(word) == [9]
    fails(launch_with(struct.pack("Q", word)), "INVALID_VALUE", "parameter 1 is missing")


def test_launches_are_recorded_whether_or_not_they_run():
    start()
    function, word = load_function(), new_word(0)
    ok(launch(function, word))
    with hooks().options(execute=False):
        ok(launch(function, word, grid=(4, 3, 2), cluster=(2, 1, 1), shared=64))
    ran, skipped = hooks().take_launches()
    assert read(word) == [1]
    assert (ran.kernel, ran.global_bytes_read, ran.global_bytes_written) == ("add", 4, 4)
    assert (skipped.grid, skipped.cluster, skipped.dynamic_shared_bytes) == ([4, 3, 2], [2, 1, 1], 64)
    assert skipped.warp_instructions == 0
    assert hooks().take_launches() == []


def test_only_the_latest_records_are_kept():
    start(execute=0)
    function = load_function()
    for blocks in range(1, 1101):
        ok(launch(function, grid=(blocks, 1, 1)))
    assert [record.grid[0] for record in hooks().take_launches()] == list(range(77, 1101))
