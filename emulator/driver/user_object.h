#pragma once

#include <cuda.h>

#include <cstdint>
#include <memory>
#include <thread>

namespace emulator::driver {

// Something of the client's that must last as long as a graph may use it.
struct UserObject {
  CUhostFn destroy;
  void* argument;

  // NVIDIA's driver also calls it on a thread of its own, for which no call waits.
  ~UserObject() { std::thread(destroy, argument).detach(); }
};

// The references that the client itself holds. Graphs, and their launches, share `object`.
struct UserObjectReferences {
  std::weak_ptr<UserObject> object;
  std::shared_ptr<UserObject> held;  // while `count` is not zero
  uint64_t count;
};

}  // namespace emulator::driver
