// Copies and fills. Each returns as early as the driver's documentation allows: "synchronous" ones included.
#include <algorithm>
#include <cstring>

#include "core/fault.h"
#include "driver/driver.h"

using namespace emulator;
using namespace emulator::driver;

namespace {

// A blocking copy from pageable memory returns once its source is staged. A larger one outlasts the staging.
constexpr size_t kStagingBytes = 1 << 20;

enum class Call { kBlocking, kAsync };

// One end of a copy.
struct Side {
  CUmemorytype type;
  uint64_t address, pitch = 0;
  BlockPtr block{};  // none for pageable host memory

  bool on_device() const { return block && block->kind != Block::Kind::kPinnedHost; }

  void locate(uint64_t width, uint64_t rows) {
    block = state().memory.find(address);
    const auto pointer = reinterpret_cast<void*>(address);
    require_value(address != 0, "the address is null");
    require_value(type != CU_MEMORYTYPE_DEVICE || block, pointer, " is not device memory");
    require_value(type != CU_MEMORYTYPE_HOST || !on_device(), pointer, " is device memory, not the host's");
    const __uint128_t span = static_cast<__uint128_t>(rows - 1) * pitch + width;
    require_value(!block || (span <= block->bytes && block->holds(address, span)), "the range at ", pointer,
                  " runs past the end of its allocation");
  }

  // When the operation runs.
  char* bytes() const {
    if (block && !block->live_on_device) {
      throw Fault(Fault::Kind::kIllegalAddress,
                  "a copy or fill ran before its memory was allocated, or after it was freed");
    }
    if (block) block->map();
    return reinterpret_cast<char*>(address);
  }
};

Side device(CUdeviceptr address) { return {CU_MEMORYTYPE_DEVICE, address}; }
Side host(const void* address) { return {CU_MEMORYTYPE_HOST, reinterpret_cast<uint64_t>(address)}; }
Side unified(CUdeviceptr address) { return {CU_MEMORYTYPE_UNIFIED, address}; }

void copy_rows(const Side& to, const Side& from, size_t width, size_t rows) {
  char* target = to.bytes();
  const char* source = from.bytes();
  for (size_t row = 0; row < rows; ++row)
    std::memmove(target + row * to.pitch, source + row * from.pitch, width);
}

void submit_staged(Stream& stream, const Side& to, const Side& from, size_t width, size_t rows) {
  const auto staging = std::make_shared<std::vector<char>>(width * rows);
  Side staged = host(staging->data());
  staged.pitch = width;
  copy_rows(staged, from, width, rows);
  stream.submit([to, staged, width, rows, staging] { copy_rows(to, staged, width, rows); });
}

void copy(Side to, Side from, size_t width, size_t rows, Call call, CUstream handle = nullptr) {
  Stream& stream = find_stream(handle);
  if (width == 0 || rows == 0) return;
  to.locate(width, rows);
  from.locate(width, rows);

  const bool blocking = call == Call::kBlocking && !(to.on_device() && from.on_device());
  if (blocking) stream.synchronise();
  const bool from_pageable = !from.block && to.on_device() && !stream.is_capturing();
  if (from_pageable && (!blocking || width * rows <= kStagingBytes)) {
    return submit_staged(stream, to, from, width, rows);
  }

  stream.submit([=] { copy_rows(to, from, width, rows); });
  const bool involves_pageable = !to.block || !from.block;
  if (blocking || (involves_pageable && !stream.is_capturing())) stream.synchronise();
}

Side side_2d(CUmemorytype type, const void* on_host, CUdeviceptr on_device, size_t x, size_t y, size_t pitch,
             const CUDA_MEMCPY2D& extent) {
  require(type != CU_MEMORYTYPE_ARRAY, CUDA_ERROR_NOT_SUPPORTED, "CUDA arrays are not emulated");
  require_value(type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED,
                "unknown memory type ", type);
  require_value(extent.Height <= 1 || (pitch >= x + extent.WidthInBytes && pitch <= INT32_MAX), "a pitch is ",
                pitch, "; it must cover a row, and be under 2^31");
  const uint64_t base = type == CU_MEMORYTYPE_HOST ? reinterpret_cast<uint64_t>(on_host) : on_device;
  return {type, base + y * pitch + x, pitch};
}

void copy_2d(const CUDA_MEMCPY2D& c, Call call, CUstream handle = nullptr) {
  copy(side_2d(c.dstMemoryType, c.dstHost, c.dstDevice, c.dstXInBytes, c.dstY, c.dstPitch, c),
       side_2d(c.srcMemoryType, c.srcHost, c.srcDevice, c.srcXInBytes, c.srcY, c.srcPitch, c), c.WidthInBytes,
       c.Height, call, handle);
}

template <typename T>
void fill(CUdeviceptr address, T value, size_t count, Call call, CUstream handle = nullptr) {
  Stream& stream = find_stream(handle);
  if (count == 0) return;
  require_value(address % sizeof(T) == 0, "the address is not a multiple of ", sizeof(T));
  Side to = device(address);
  to.pitch = sizeof(T);
  to.locate(sizeof(T), count);
  stream.submit([=] { std::fill_n(reinterpret_cast<T*>(to.bytes()), count, value); });
  if (call == Call::kBlocking && !to.on_device()) stream.synchronise();
}

}  // namespace

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return api([&] { copy(unified(to), unified(from), bytes, 1, Call::kBlocking); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return api([&] { copy(device(to), host(from), bytes, 1, Call::kBlocking); });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return api([&] { copy(host(to), device(from), bytes, 1, Call::kBlocking); });
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return api([&] { copy(device(to), device(from), bytes, 1, Call::kBlocking); });
}

CUresult cuMemcpy2D(const CUDA_MEMCPY2D* description) {
  return api([&] { copy_2d(deref(description), Call::kBlocking); });
}

CUresult cuMemcpy2DUnaligned(const CUDA_MEMCPY2D* description) { return cuMemcpy2D(description); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return api([&] { copy(unified(to), unified(from), bytes, 1, Call::kAsync, stream); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return api([&] { copy(device(to), host(from), bytes, 1, Call::kAsync, stream); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return api([&] { copy(host(to), device(from), bytes, 1, Call::kAsync, stream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return api([&] { copy(device(to), device(from), bytes, 1, Call::kAsync, stream); });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* description, CUstream stream) {
  return api([&] { copy_2d(deref(description), Call::kAsync, stream); });
}

CUresult cuMemsetD8(CUdeviceptr address, uint8_t value, size_t count) {
  return api([&] { fill(address, value, count, Call::kBlocking); });
}

CUresult cuMemsetD16(CUdeviceptr address, uint16_t value, size_t count) {
  return api([&] { fill(address, value, count, Call::kBlocking); });
}

CUresult cuMemsetD32(CUdeviceptr address, uint32_t value, size_t count) {
  return api([&] { fill(address, value, count, Call::kBlocking); });
}

CUresult cuMemsetD8Async(CUdeviceptr address, uint8_t value, size_t count, CUstream stream) {
  return api([&] { fill(address, value, count, Call::kAsync, stream); });
}

CUresult cuMemsetD16Async(CUdeviceptr address, uint16_t value, size_t count, CUstream stream) {
  return api([&] { fill(address, value, count, Call::kAsync, stream); });
}

CUresult cuMemsetD32Async(CUdeviceptr address, uint32_t value, size_t count, CUstream stream) {
  return api([&] { fill(address, value, count, Call::kAsync, stream); });
}
