#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "core/global_memory.h"
#include "core/gpu.h"
#include "core/options.h"
#include "ptx/module.h"

namespace emulator {

// A launch that the driver has already checked against the device's limits.
struct Launch {
  const Kernel* kernel = nullptr;
  Dim3 grid{1, 1, 1}, block{1, 1, 1}, cluster{1, 1, 1};
  uint32_t dynamic_shared_bytes = 0;
  uint32_t registers_per_thread = 0;  // from the cubin; 0 for PTX text
  bool programmatic = false;          // may start before the previous kernel on its stream has ended
  std::vector<uint8_t> parameters;    // laid out as kernel->parameters says
};

struct BlockCounters {
  uint64_t tensor_flops = 0;
  uint64_t global_bytes_read = 0;
  uint64_t bytes_prefetched_before_wait = 0;  // before griddepcontrol.wait
};

struct Counters {
  uint64_t warp_instructions = 0;
  uint64_t global_bytes_written = 0;
  // Warp instructions, and those of them that ran while a tcgen05.mma of their block was in flight.
  uint64_t exponentials = 0, exponentials_during_mma = 0;
  uint64_t tensor_memory_loads = 0, tensor_memory_loads_during_mma = 0;
  uint64_t bank_conflicts = 0;          // shared-memory passes beyond the fewest possible
  std::vector<BlockCounters> by_block;  // by linear block index
  // The layouts that ran, such as "wgmma bf16 B K-major swizzle128".
  std::set<std::string> modes;
};

// Runs the whole grid. Throws a Fault that names the kernel, the PTX line and the cause.
Counters run(const Launch& launch, const Gpu& gpu, const Options& options, GlobalMemory& memory);

}  // namespace emulator
