// Allocating and freeing memory, at once or in stream order, and asking about a pointer.
#include <algorithm>

#include "driver/driver.h"

using namespace emulator::driver;
using Kind = Block::Kind;

namespace {

BlockPtr allocate_now(Kind kind, size_t bytes) {
  Context& context = current_context();
  forbid_unsafe_call_in_capture();
  const BlockPtr block = state().memory.allocate(kind, context, bytes);
  block->live_on_device = true;
  return block;
}

// In a capture the graph owns the memory, and the pool is left alone.
void allocate_in_stream(CUdeviceptr& address, size_t bytes, Pool& pool, Stream& stream) {
  address = 0;
  if (bytes == 0) return;
  require(&pool.device == stream.context->device, CUDA_ERROR_NOT_SUPPORTED,
          "a pool of another device than the stream's is not emulated");
  if (stream.is_legacy()) forbid_legacy_stream_in_capture(*stream.context);

  BlockPtr block;
  std::shared_ptr<GraphAllocation> reservation;
  if (stream.is_capturing()) {
    block = state().memory.allocate(Kind::kGraph, *stream.context, bytes);
    reservation = std::make_shared<GraphAllocation>(block);
    stream.captured.capture->graph().allocations.push_back(reservation);
  } else {
    forbid_unsafe_call_in_capture();
    block = state().memory.allocate(Kind::kStreamOrdered, *stream.context, bytes, &pool);
  }
  // The task holds the reservation, since a graph may be destroyed while a launch of it is pending.
  stream.submit([block, reservation] {
    block->live_on_device = true;
    block->mapped = false;
  });
  address = block->base;
}

BlockPtr block_to_free(uint64_t address, bool on_host) {
  const BlockPtr block = state().memory.find(address);
  const bool allocated = block && block->base == address && block->live_on_host;
  require_value(allocated && (block->kind == Kind::kPinnedHost) == on_host, reinterpret_cast<void*>(address),
                " is not the start of a live ", on_host ? "pinned host" : "device", " allocation");
  return block;
}

void free_now(uint64_t address, bool on_host) {
  current_context();
  if (address == 0) return;
  forbid_unsafe_call_in_capture();
  const BlockPtr block = block_to_free(address, on_host);
  // Only memory from outside the stream-ordered allocator waits for the work that may be using it.
  if (block->kind == Kind::kDevice || on_host) state().work.complete_all(block->context);
  block->free_on_host();
  state().memory.free(block);
  current_context();
}

void capture_free(Capture& capture, const BlockPtr& block) {
  const auto allocation = std::ranges::find(capture.graph().allocations, block, &GraphAllocation::block);
  require_value(allocation != capture.graph().allocations.end(),
                "a capture can free only memory that it allocated");
  (*allocation)->freed_in_graph = true;
}

template <typename T>
void store(void* data, T value) {
  deref(static_cast<T*>(data)) = value;
}

// Without a block, the answer is that for an address of which the driver knows nothing.
void describe_pointer(void* data, CUpointer_attribute attribute, CUdeviceptr address, const Block* block) {
  const bool on_host = block && block->kind == Kind::kPinnedHost;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: {
      const bool has_context = on_host || (block && block->kind == Kind::kDevice);
      return store<CUcontext>(data, has_context ? block->context->handle : nullptr);
    }
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return store<unsigned>(data, !block ? 0 : on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return store<CUdeviceptr>(data, block ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER: return store<CUdeviceptr>(data, on_host ? address : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return store<int>(data, block ? block->context->device->ordinal : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return store<uint64_t>(data, block ? block->id : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return store<CUdeviceptr>(data, block ? block->base : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return store<size_t>(data, block ? block->bytes : 0);
    case CU_POINTER_ATTRIBUTE_MAPPED: return store<bool>(data, block);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return store<bool>(data, false);
    default: fail(CUDA_ERROR_NOT_SUPPORTED, "pointer attribute ", attribute, " is not emulated");
  }
}

BlockPtr live_block(CUdeviceptr address) {
  const BlockPtr block = state().memory.find(address);
  return block && block->live_on_host ? block : nullptr;
}

}  // namespace

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return api([&] {
    const Device& device = *current_context().device;
    if (free) *free = device.free_bytes();
    if (total) *total = device.gpu.memory_bytes;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return api([&] {
    CUdeviceptr& result = deref(address);
    result = allocate_now(Kind::kDevice, bytes)->base;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return api([&] { free_now(address, false); });
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
  return api([&] {
    constexpr unsigned kFlags =
        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    require_value((flags & ~kFlags) == 0, "unknown flags");
    void*& result = deref(address);
    const BlockPtr block = allocate_now(Kind::kPinnedHost, bytes);
    block->map();
    result = reinterpret_cast<void*>(block->base);
  });
}

CUresult cuMemAllocHost(void** address, size_t bytes) { return cuMemHostAlloc(address, bytes, 0); }

CUresult cuMemFreeHost(void* address) {
  return api([&] { free_now(reinterpret_cast<uint64_t>(address), true); });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream handle) {
  return api([&] {
    Stream& stream = find_stream(handle);
    allocate_in_stream(deref(address), bytes, *state().pools[stream.context->device->default_pool], stream);
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool pool, CUstream stream) {
  return api([&] { allocate_in_stream(deref(address), bytes, *state().pools[pool], find_stream(stream)); });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  return api([&] {
    Stream& stream = find_stream(handle);
    if (address == 0) return;
    const BlockPtr block = block_to_free(address, false);
    if (stream.is_capturing()) {
      capture_free(*stream.captured.capture, block);
    } else {
      forbid_unsafe_call_in_capture();
    }
    stream.submit([block] { state().memory.free(block); });
    block->free_on_host();
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
  return api([&] {
    current_context();
    const BlockPtr block = live_block(address);
    require(block != nullptr, CUDA_ERROR_NOT_FOUND);
    if (base) *base = block->base;
    if (bytes) *bytes = block->bytes;
  });
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  return api([&] {
    const BlockPtr block = live_block(address);
    require_value(block != nullptr);
    require_value(attribute != CU_POINTER_ATTRIBUTE_HOST_POINTER || block->kind == Kind::kPinnedHost);
    describe_pointer(data, attribute, address, block.get());
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** data,
                                CUdeviceptr address) {
  return api([&] {
    require_value(attributes && data, "a pointer argument is null");
    const BlockPtr block = live_block(address);
    for (unsigned i = 0; i < count; ++i) describe_pointer(data[i], attributes[i], address, block.get());
  });
}
