#pragma once

#include <cuda.h>

#include <deque>
#include <mutex>
#include <utility>

#include "core/options.h"
#include "driver/context.h"
#include "driver/error.h"
#include "driver/function.h"
#include "driver/handles.h"
#include "driver/memory.h"
#include "driver/stream.h"
#include "machine/launch.h"

namespace emulator::driver {

// What tests can learn of a launch.
struct LaunchRecord {
  std::shared_ptr<const Kernel> kernel;
  Dim3 grid, block, cluster;
  uint32_t dynamic_shared_bytes;
  bool programmatic;
  std::unique_ptr<const Counters> counters;  // null if it was not run, which keeps such a launch cheap
};

// Everything that cuInit brings into being. One lock guards it, and kernels run under that lock.
struct Driver {
  int version = 0;
  Options options;
  std::deque<Device> devices;
  Memory memory;
  Work work;
  std::vector<std::shared_ptr<Capture>> captures;  // those under way
  std::deque<LaunchRecord> launches;               // the most recent

  Handles<CUcontext, Context> contexts{"context", CUDA_ERROR_INVALID_CONTEXT};
  Handles<CUstream, Stream> streams{"stream"};
  Handles<CUevent, Event> events{"event"};
  Handles<CUmemoryPool, Pool*> pools{"memory pool", CUDA_ERROR_INVALID_VALUE};
  Handles<CUmodule, LoadedModule> modules{"module"};
  Handles<CUfunction, Function> functions{"function"};
  Handles<CUlibrary, Library> libraries{"library"};
  Handles<CUkernel, LibraryKernel> kernels{"kernel"};
  Handles<CUgraph, Graph> graphs{"graph", CUDA_ERROR_INVALID_VALUE};
  Handles<CUgraphExec, GraphExec> executables{"executable graph", CUDA_ERROR_INVALID_VALUE};
  Handles<CUuserObject, UserObjectReferences> user_objects{"user object", CUDA_ERROR_INVALID_VALUE};

  Device& device(CUdevice ordinal);
};

void initialise();

// Takes the lock. Fails before cuInit, and in a child forked after it.
std::unique_lock<std::mutex> enter();

// Only between enter() and the end of the call.
Driver& state();

// The body of an entry point that works before cuInit: no exception may reach the client.
template <typename Body>
CUresult guarded(Body body, const char* name = __builtin_FUNCTION()) {
  try {
    body();
    return CUDA_SUCCESS;
  } catch (...) {
    return report_exception(name);
  }
}

// The body of any other entry point.
template <typename Body>
CUresult api(Body body, const char* name = __builtin_FUNCTION()) {
  const auto locked = [&] {
    const auto lock = enter();
    body();
  };
  return guarded(locked, name);
}

}  // namespace emulator::driver
