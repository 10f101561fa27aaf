#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace emulator::driver {

// What the emulator needs of a cubin. The machine code is not among it.
struct Cubin {
  std::string ptx;
  int toolkit_major = 0;                      // of the ptxas that made it
  std::map<std::string, uint32_t> registers;  // a thread, by kernel
};

bool is_cubin(const void* image);

// Throws CUDA_ERROR_INVALID_IMAGE if it is malformed or holds no PTX.
Cubin read_cubin(const void* image);

}  // namespace emulator::driver
