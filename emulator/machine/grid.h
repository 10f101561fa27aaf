#pragma once

#include <random>
#include <vector>

#include "check/global_writers.h"
#include "check/shared_shadow.h"
#include "machine/launch.h"
#include "ptx/program.h"

namespace emulator {

// What all the blocks of one launch share.
class Grid {
 public:
  Grid(const Launch& launch, const Gpu& gpu, const Options& options, GlobalMemory& memory);

  bool checked() const { return options.checks != Checks::kOff; }
  bool strict() const { return options.checks == Checks::kStrict; }
  uint32_t random_below(uint32_t bound) { return random_() % bound; }
  // Whether the schedule has asynchronous work complete as soon as it is issued.
  bool completes_at_issue();

  // The position of a cluster that has not started. Nobody else will be given it.
  std::optional<Dim3> launch_cluster();
  std::optional<Dim3> cancel_cluster();

  // Throws unless the bytes lie in one live allocation.
  uint8_t* global_bytes(uint64_t address, uint64_t bytes) {
    if (!holds(recent_, address, bytes)) recent_ = find_allocation(address, bytes);
    return reinterpret_cast<uint8_t*>(address);
  }

  // Scratch space for one access at a time.
  Footprint& empty_footprint() {
    footprint_.clear();
    return footprint_;
  }
  const Footprint& footprint() const { return footprint_; }
  const Footprint& footprint_of(uint32_t offset, uint32_t bytes) {
    empty_footprint().add(offset, bytes);
    return footprint_;
  }

  const Launch& launch;
  const Program& program;
  const Gpu& gpu;
  const Options& options;
  const uint32_t threads_per_block, warps_per_block, blocks_per_cluster;
  const Dim3 clusters;
  Counters counters;
  GlobalWriters writers;
  uint64_t events = 0;  // counts whatever could end a wait: stores, arrivals, completions, exits

 private:
  static bool holds(const Allocation& allocation, uint64_t address, uint64_t bytes) {
    return address - allocation.base < allocation.bytes &&
           bytes <= allocation.bytes - (address - allocation.base);
  }
  Allocation find_allocation(uint64_t address, uint64_t bytes);

  GlobalMemory& memory_;
  uint64_t next_cluster_ = 0, end_of_clusters_;
  Allocation recent_;
  Footprint footprint_;
  std::mt19937_64 random_;
};

inline uint64_t volume(const Dim3& extents) { return uint64_t{extents[0]} * extents[1] * extents[2]; }

inline Dim3 unravel(uint64_t index, const Dim3& extents) {
  return {uint32_t(index % extents[0]), uint32_t(index / extents[0] % extents[1]),
          uint32_t(index / extents[0] / extents[1])};
}

std::string spell(const Dim3& index);

}  // namespace emulator
