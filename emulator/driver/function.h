#pragma once

#include <cuda.h>

#include <map>

#include "driver/image.h"

namespace emulator::driver {

struct Context;
using Attributes = std::map<CUfunction_attribute, int>;

// A CUmodule: an image in one context.
struct LoadedModule {
  Context* context = nullptr;
  ImagePtr image;
  std::map<std::string, CUfunction> functions{};
};

// A CUlibrary: an image for every context.
struct Library {
  ImagePtr image;
  std::map<std::string, CUkernel> kernels{};
};

// A CUkernel: it becomes a Function in each context that uses it.
struct LibraryKernel {
  ImagePtr image;
  Code code;
  std::map<CUdevice, Attributes> attributes{};
  std::map<const Context*, CUfunction> functions{};

  CUfunction function_in(Context& context);
};

// A CUfunction.
struct Function {
  Context* context = nullptr;
  ImagePtr image;
  Code code;
  const Attributes* inherited = nullptr;  // from its CUkernel; its own override them
  Attributes attributes{};

  const Gpu& gpu() const;
  int get(CUfunction_attribute attribute) const;
  void set(CUfunction_attribute attribute, int value);

  // The cluster that the kernel or its attributes insist on.
  std::optional<Dim3> required_cluster() const;

  // How many blocks an SM, and how many clusters the GPU, can hold at once.
  int resident_blocks(uint64_t threads, uint64_t dynamic_shared_bytes) const;
  int resident_clusters(uint64_t threads, uint64_t dynamic_shared_bytes, uint64_t cluster_blocks) const;
};

// The function that a CUfunction, or a CUkernel passed as one, means in `context`.
Function& find_function(CUfunction handle, Context& context);

constexpr int kWarpThreads = 32;
constexpr int kMaxBlockThreads = 1024;
constexpr int kRegistersPerSm = 64 << 10;
constexpr int kSharedBytesWithoutOptIn = 48 << 10;
constexpr int kReservedSharedBytes = 1 << 10;  // of each block, for the system
constexpr Dim3 kMaxBlock{1024, 1024, 64}, kMaxGrid{0x7fffffff, 65535, 65535};

int max_blocks_per_sm(const Gpu& gpu);

// The most threads that a block can have before it runs out of registers.
int threads_that_fit(uint32_t registers_per_thread);

inline uint64_t volume(const Dim3& size) { return uint64_t{size[0]} * size[1] * size[2]; }

}  // namespace emulator::driver
