#pragma once

#include <array>
#include <deque>
#include <map>
#include <vector>

#include "check/shared_shadow.h"
#include "machine/mbarrier.h"
#include "machine/named_barrier.h"
#include "machine/tensor_memory.h"
#include "machine/warp.h"

namespace emulator {

class Cluster;

// A shared address holds the block's rank in its cluster above the offset.
constexpr int kRankShift = 24;
constexpr uint32_t kOffsetMask = (1 << kRankShift) - 1;

// A thread block: its warps, shared and tensor memory, and barriers.
class Block {
 public:
  Block(Cluster& cluster, uint32_t rank);
  Block(const Block&) = delete;

  uint32_t live_warps() const { return live_warps_; }
  void on_exit(Warp& warp);
  uint32_t registers_at_launch() const;
  bool knows_registers_at_launch() const;

  // Throws unless the bytes lie in the block's shared memory.
  uint8_t* shared_bytes(uint32_t offset, uint32_t bytes) {
    if (offset < grid.program.shared_begin || uint64_t{offset} + bytes > shared_.size()) {
      refuse_shared(offset, bytes);
    }
    return shared_.data() + offset;
  }
  uint8_t* shared_base() { return shared_.data(); }
  Mbarrier& mbarrier(uint32_t offset);
  // Another block's `warp` reaches in: this one must have started, and must outlive `access`.
  void receive(Warp& warp, const std::shared_ptr<Access>& access);
  void require_started(const Warp& visitor) const;
  void must_outlive(const Warp& warp, const std::shared_ptr<Access>& access);
  // Checks an access to this block's shared memory. `same_value`: a store changes no byte.
  void record(Warp& warp, const std::shared_ptr<Access>& access, const Footprint& footprint,
              bool same_value = false);

  Cluster& cluster;
  Grid& grid;
  const uint32_t rank;
  const Dim3 position;
  const uint64_t linear_index;
  BlockCounters& counters;
  std::deque<Warp> warps;
  TensorMemory tensor_memory;

  std::array<NamedBarrier, 16> named_barriers;
  uint32_t spare_registers = 0;        // per lane; what setmaxnreg has given back
  bool synchronises_globally = false;  // it has read global memory with an atomic or a strong load

 private:
  [[noreturn]] void refuse_shared(uint32_t offset, uint32_t bytes) const;
  void check_exit();

  std::vector<uint8_t> shared_;
  SharedShadow shadow_;
  std::map<uint32_t, Mbarrier> mbarriers_;
  std::map<std::pair<const Warp*, const Instruction*>, std::shared_ptr<Access>> visits_;
  uint32_t live_warps_;
};

}  // namespace emulator
