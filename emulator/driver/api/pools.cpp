// The pools that stream-ordered allocations come from.
#include "driver/driver.h"

using namespace emulator::driver;

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  return api([&] { deref(pool) = state().device(device).default_pool; });
}

// There is no cuDeviceSetMemPool, so a device's current pool is always its default one.
CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
  return cuDeviceGetDefaultMemPool(pool, device);
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return api([&] {
    const CUmemPoolProps& wanted = deref(properties);
    require_value(wanted.allocType != CU_MEM_ALLOCATION_TYPE_INVALID &&
                      wanted.location.type != CU_MEM_LOCATION_TYPE_INVALID,
                  "the pool's allocation type and location must be given");
    require(wanted.allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                wanted.location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                wanted.handleTypes == CU_MEM_HANDLE_TYPE_NONE,
            CUDA_ERROR_NOT_SUPPORTED, "only pools of device memory within one process are emulated");
    forbid_unsafe_call_in_capture();
    CUmemoryPool& result = deref(pool);
    result = state().device(wanted.location.id).create_pool(wanted.maxSize);
  });
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
  return api([&] {
    Pool& pool = *state().pools[handle];
    require_value(handle != pool.device.default_pool, "a device's default pool cannot be destroyed");
    forbid_unsafe_call_in_capture();
    pool.release_threshold = 0;
    pool.trim_to(0);
    state().pools.remove(handle);
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t bytes_to_keep) {
  return api([&] {
    forbid_unsafe_call_in_capture();
    state().pools[pool]->trim_to(bytes_to_keep);
  });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return api([&] { state().pools[pool]->get(attribute, value); });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return api([&] { state().pools[pool]->set(attribute, value); });
}
