#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace emulator {

// One emulated device.
struct Gpu {
  std::string name;
  int major = 0, minor = 0;
  int sm_count = 0;
  uint32_t shared_bytes_per_block = 0;  // the opt-in limit
  uint32_t l2_bytes = 0;
  uint64_t memory_bytes = 0;
  int threads_per_sm = 2048;
  std::vector<int> gpc_sms = {};  // a cluster lies within one of these groups of SMs
};

}  // namespace emulator
