#include "driver/pool.h"

#include <algorithm>

#include "driver/driver.h"

namespace emulator::driver {

void Pool::lend(uint64_t bytes) {
  require(max_bytes_ == 0 || bytes <= max_bytes_ - used_, CUDA_ERROR_OUT_OF_MEMORY);
  const auto lacking = [&] { return bytes - std::min(bytes, reserved_ - used_); };
  if (lacking() > device.free_bytes()) device.reclaim();
  const uint64_t growth = lacking();
  device.take(growth);
  reserved_ += growth;
  used_ += bytes;
  most_reserved_ = std::max(most_reserved_, reserved_);
  most_used_ = std::max(most_used_, used_);
}

void Pool::begin_free(uint64_t bytes) {
  used_ -= bytes;
  being_freed_ += bytes;
}

void Pool::trim_to(uint64_t bytes) {
  const uint64_t released = reserved_ - std::min(reserved_, std::max(bytes, used_ + being_freed_));
  reserved_ -= released;
  device.allocated_bytes -= released;
}

void Pool::get(CUmemPool_attribute attribute, void* value) const {
  uint64_t& bytes = deref(static_cast<uint64_t*>(value));
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: bytes = release_threshold; break;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: bytes = reserved_; break;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: bytes = most_reserved_; break;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: bytes = used_; break;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: bytes = most_used_; break;
    default: fail(CUDA_ERROR_NOT_SUPPORTED, "pool attribute ", attribute, " is not emulated");
  }
}

void Pool::set(CUmemPool_attribute attribute, const void* value) {
  const uint64_t& bytes = deref(static_cast<const uint64_t*>(value));
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: release_threshold = bytes; break;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
      require_value(bytes == 0, "a high watermark can only be reset, to 0");
      if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH) {
        most_used_ = used_;
      } else {
        most_reserved_ = reserved_;
      }
      break;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: fail(CUDA_ERROR_INVALID_VALUE, "the attribute is read-only");
    default: fail(CUDA_ERROR_NOT_SUPPORTED, "pool attribute ", attribute, " is not emulated");
  }
}

}  // namespace emulator::driver
