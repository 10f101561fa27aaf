#include "machine/grid.h"

#include "ptx/message.h"

namespace emulator {

Grid::Grid(const Launch& launch, const Gpu& gpu, const Options& options, GlobalMemory& memory)
    : launch(launch),
      program(*launch.kernel->program),
      gpu(gpu),
      options(options),
      threads_per_block(volume(launch.block)),
      warps_per_block((threads_per_block + kWarpSize - 1) / kWarpSize),
      blocks_per_cluster(volume(launch.cluster)),
      clusters{launch.grid[0] / launch.cluster[0], launch.grid[1] / launch.cluster[1],
               launch.grid[2] / launch.cluster[2]},
      memory_(memory),
      end_of_clusters_(volume(clusters)),
      random_(options.seed) {
  counters.by_block.resize(volume(launch.grid));
}

bool Grid::completes_at_issue() {
  return options.schedule == Schedule::kEager ||
         (options.schedule == Schedule::kSeeded && random_below(4) == 0);
}

std::optional<Dim3> Grid::launch_cluster() {
  if (next_cluster_ == end_of_clusters_) return std::nullopt;
  return unravel(next_cluster_++, clusters);
}

// On a GPU the first wave would be running already.
std::optional<Dim3> Grid::cancel_cluster() {
  const uint64_t first_wave = gpu.sm_count / blocks_per_cluster;
  if (end_of_clusters_ <= std::max(next_cluster_, first_wave)) return std::nullopt;
  return unravel(--end_of_clusters_, clusters);
}

Allocation Grid::find_allocation(uint64_t address, uint64_t bytes) {
  for (const auto& variable : program.variables) {
    if (holds(variable->extent, address, bytes)) return variable->extent;
  }
  const std::optional<Allocation> allocation = memory_.find(address);
  if (!allocation) {
    fail(Fault::Kind::kIllegalAddress, "global address ", Hex{address}, " is in no live allocation");
  }
  if (!holds(*allocation, address, bytes)) {
    fail(Fault::Kind::kIllegalAddress, bytes, " bytes at offset ", address - allocation->base,
         " run past the end of an allocation of ", allocation->bytes, " bytes");
  }
  return *allocation;
}

std::string spell(const Dim3& index) { return concat("(", index[0], ",", index[1], ",", index[2], ")"); }

}  // namespace emulator
