#pragma once

#include <cuda.h>

#include <cstdint>

namespace emulator::driver {

struct Device;

// The books of a stream-ordered allocator: what it has lent out, and what it has taken from its device.
// NVIDIA's takes memory in larger pieces, but promises no size for them, so this takes just what it needs.
class Pool {
 public:
  Pool(Device& device, uint64_t max_bytes) : device(device), max_bytes_(max_bytes) {}

  void lend(uint64_t bytes);
  // A later allocation can use freed bytes at once. The device gets them back only after the stream's free.
  void begin_free(uint64_t bytes);
  void end_free(uint64_t bytes) { being_freed_ -= bytes; }
  void trim_to(uint64_t bytes);

  void get(CUmemPool_attribute attribute, void* value) const;
  void set(CUmemPool_attribute attribute, const void* value);

  Device& device;
  uint64_t release_threshold = 0;

 private:
  const uint64_t max_bytes_;  // 0 for no limit
  uint64_t used_ = 0, being_freed_ = 0, reserved_ = 0, most_used_ = 0, most_reserved_ = 0;
};

}  // namespace emulator::driver
