"""Allocation, poison, copies and fills."""

import ctypes
import resource

import numpy as np
import pytest
from cuda.bindings import driver as cu

from emulator.api import hooks
from tests.emulator.driver.client import (
    POISON,
    fails,
    launch,
    load_function,
    new_stream,
    new_word,
    ok,
    read,
    recorded_event,
    start,
    use_device,
)

GIB = 1 << 30
Pointer = cu.CUpointer_attribute


@pytest.mark.parametrize("words", [1, 1000, 5_000_001])
def test_new_memory_is_poison(words):
    start()
    address = int(ok(cu.cuMemAlloc(4 * words)))
    assert read(address) == read(address + 4 * (words - 1)) == [POISON]


def test_a_huge_allocation_costs_only_what_is_written():
    start()
    function = load_function()
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    last = int(ok(cu.cuMemAlloc(70 * GIB))) + 70 * GIB - 4
    ok(launch(function, last, 6))
    assert read(last - 4, 2) == [POISON, 5]
    assert read(last - 64 * GIB) == [POISON]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib < 100 * 1024


def test_memory_runs_out_and_comes_back():
    start()
    address = ok(cu.cuMemAllocAsync(50 * GIB, 0))
    assert ok(cu.cuMemGetInfo()) == (30 * GIB, 80 * GIB)
    fails(cu.cuMemAlloc(50 * GIB), "OUT_OF_MEMORY")
    ok(cu.cuMemFreeAsync(address, 0))
    ok(cu.cuMemAlloc(50 * GIB))


def test_bad_allocations_and_frees():
    start()
    fails(cu.cuMemAlloc(0), "INVALID_VALUE")
    word = new_word()
    fails(cu.cuMemFree(word + 1), "INVALID_VALUE")
    fails(cu.cuMemFreeHost(word), "INVALID_VALUE")
    ok(cu.cuMemFree(word))
    fails(cu.cuMemFree(word), "INVALID_VALUE")
    assert new_word() != word


def test_copies_and_fills_stay_inside_an_allocation():
    start()
    word, host = new_word(), np.zeros(2, np.uint32)
    fails(cu.cuMemcpyHtoD(word, host, 5), "INVALID_VALUE", "past the end")
    fails(cu.cuMemcpyDtoH(host, word + 1, 4), "INVALID_VALUE", "past the end")
    fails(cu.cuMemcpyDtoD(word, host.ctypes.data, 4), "INVALID_VALUE", "not device memory")
    fails(cu.cuMemsetD16(word, 0, 3), "INVALID_VALUE", "past the end")
    fails(cu.cuMemsetD32(word, 0, 1 << 62), "INVALID_VALUE", "past the end")
    fails(cu.cuMemsetD16(word + 1, 0, 1), "INVALID_VALUE", "multiple of 2")


def test_fills_of_each_width():
    start()
    address = int(ok(cu.cuMemAlloc(16)))
    ok(cu.cuMemsetD8(address, 0x12, 4))
    ok(cu.cuMemsetD16(address + 4, 0x1234, 2))
    ok(cu.cuMemsetD32(address + 8, 0x12345678, 1))
    assert read(address, 4) == [0x12121212, 0x12341234, 0x12345678, POISON]


def test_a_2d_copy():
    start()
    source, address = np.arange(20, dtype=np.uint32).reshape(4, 5), ok(cu.cuMemAlloc(24))
    copy = cu.CUDA_MEMCPY2D()
    copy.srcMemoryType, copy.srcHost, copy.srcPitch = cu.CUmemorytype.CU_MEMORYTYPE_HOST, source, 20
    copy.dstMemoryType, copy.dstDevice, copy.dstPitch = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, address, 12
    copy.srcXInBytes, copy.srcY, copy.WidthInBytes, copy.Height = 4, 2, 8, 2
    ok(cu.cuMemcpy2D(copy))
    assert read(address, 6) == [11, 12, POISON, 16, 17, POISON]
    copy.dstPitch = 4
    fails(cu.cuMemcpy2D(copy), "INVALID_VALUE", "pitch")


def test_pageable_memory_is_read_at_the_call_and_pinned_memory_when_the_copy_runs():
    start()
    stream, first, second = new_stream(), new_word(), new_word()
    pageable = np.ones(1, np.uint32)
    pinned = ctypes.c_uint32.from_address(ok(cu.cuMemAllocHost(4)))
    pinned.value = 1
    ok(cu.cuMemcpyHtoDAsync(first, pageable, 4, stream))
    ok(cu.cuMemcpyHtoDAsync(second, ctypes.addressof(pinned), 4, stream))
    pageable[0] = pinned.value = 2
    assert read(first, stream=stream) + read(second, stream=stream) == [1, 2]

    ok(cu.cuMemcpyDtoHAsync(ctypes.addressof(pinned), first, 4, stream))
    assert pinned.value == 2
    ok(cu.cuStreamSynchronize(stream))
    assert pinned.value == 1


def test_a_blocking_upload_may_return_before_it_lands():
    start()
    word = new_word()
    ok(cu.cuMemcpyHtoD(word, np.ones(1, np.uint32), 4))
    assert read(word, stream=new_stream()) == [POISON]
    assert read(word) == [1]


def test_pointer_attributes():
    start(gpus="h100,a100")
    context = use_device(1)
    word = new_word()
    use_device(0)
    # cuda-python 12.9 returns the wrong one of its own fields for this attribute.
    ordinal, attribute = ctypes.c_int(), int(Pointer.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
    hooks().call("cuPointerGetAttribute", ctypes.byref(ordinal), attribute, ctypes.c_uint64(word + 3))
    assert ordinal.value == 1
    assert int(ok(cu.cuPointerGetAttribute(Pointer.CU_POINTER_ATTRIBUTE_CONTEXT, word))) == int(context)
    assert int(ok(cu.cuPointerGetAttribute(Pointer.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, word + 3))) == word
    fails(cu.cuPointerGetAttribute(Pointer.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, word + 4), "INVALID_VALUE")
    assert ok(cu.cuPointerGetAttributes(1, [Pointer.CU_POINTER_ATTRIBUTE_MEMORY_TYPE], word + 4)) == [0]


def test_free_waits_for_work_on_ordinary_memory():
    start()
    word = new_word(0)
    ok(launch(load_function(), word, stream=new_stream()))
    ok(cu.cuMemFree(word))
    ok(cu.cuCtxSynchronize())


@pytest.mark.parametrize("ordered", [True, False])
def test_stream_ordered_memory_exists_only_after_its_allocation(ordered):
    start()
    owner, user = new_stream(), new_stream()
    word = ok(cu.cuMemAllocAsync(4, owner))
    if ordered:
        ok(cu.cuStreamWaitEvent(user, recorded_event(owner), 0))
    ok(launch(load_function(), word, stream=user))
    fails(cu.cuStreamSynchronize(user), "SUCCESS" if ordered else "ILLEGAL_ADDRESS")


@pytest.mark.parametrize("ordered", [True, False])
def test_stream_ordered_memory_exists_only_before_its_free(ordered):
    start()
    owner, user = new_stream(), new_stream()
    word = ok(cu.cuMemAllocAsync(4, owner))
    ok(cu.cuStreamSynchronize(owner))
    ok(cu.cuMemsetD32Async(word, 0, 1, user))
    if ordered:
        ok(cu.cuStreamWaitEvent(owner, recorded_event(user), 0))
    ok(cu.cuMemFreeAsync(word, owner))
    fails(cu.cuCtxSynchronize(), "SUCCESS" if ordered else "ILLEGAL_ADDRESS")
