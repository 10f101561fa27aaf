#pragma once

#include <cuda.h>

#include <list>
#include <map>
#include <thread>
#include <vector>

#include "core/gpu.h"
#include "driver/pool.h"
#include "driver/stream.h"

namespace emulator::driver {

struct Device {
  CUdevice ordinal = 0;
  Gpu gpu;
  CUcontext primary = nullptr;
  int primary_references = 0;
  uint64_t allocated_bytes = 0;  // with all that its pools have reserved
  CUmemoryPool default_pool = nullptr;
  std::list<Pool> pools = {};  // destroyed ones too, since their allocations outlive them

  CUmemoryPool create_pool(uint64_t max_bytes = 0);
  uint64_t free_bytes() const { return gpu.memory_bytes - allocated_bytes; }
  void take(uint64_t bytes);
  // For when memory runs short: runs the frees that wait in streams, and empties the pools.
  void reclaim();
  // What follows each wait of the host for a stream, an event or a context.
  void trim_pools();
};

// Its handle outlives its destruction, since other threads may still have it current.
struct Context {
  Device* device = nullptr;
  CUcontext handle = nullptr;
  unsigned flags = 0;
  bool active = false;
  CUresult fault = CUDA_SUCCESS;  // sticks until the context is reset
  std::map<CUlimit, size_t> limits{{CU_LIMIT_STACK_SIZE, 1 << 10},
                                   {CU_LIMIT_PRINTF_FIFO_SIZE, 1 << 20},
                                   {CU_LIMIT_MALLOC_HEAP_SIZE, 8 << 20}};
  Stream legacy_stream;
  std::map<std::thread::id, Stream> per_thread_streams;

  void require_usable() const;

  // Finishes its work, then releases everything that it owns.
  void destroy();
};

Context& create_context(Device& device);

// This thread's contexts; the last is current.
std::vector<Context*>& context_stack();

Context& current_context();

}  // namespace emulator::driver
