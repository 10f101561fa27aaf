#include "machine/block.h"

#include "machine/cluster.h"
#include "ptx/declaration.h"
#include "ptx/message.h"

namespace emulator {
namespace {

constexpr uint32_t kRegistersPerSm = 65536, kMaxRegisters = 256, kRegisterUnit = 8;

Dim3 position_of(const Cluster& cluster, uint32_t rank) {
  const Dim3& shape = cluster.grid.launch.cluster;
  Dim3 position = unravel(rank, shape);
  for (int axis = 0; axis < 3; ++axis) position[axis] += cluster.position[axis] * shape[axis];
  return position;
}

uint32_t end_of_shared(const Grid& grid) {
  if (grid.launch.dynamic_shared_bytes == 0) {
    return grid.program.shared_begin + grid.launch.kernel->static_shared_bytes;
  }
  return grid.program.dynamic_shared_begin + grid.launch.dynamic_shared_bytes;
}

}  // namespace

Block::Block(Cluster& cluster, uint32_t rank)
    : cluster(cluster),
      grid(cluster.grid),
      rank(rank),
      position(position_of(cluster, rank)),
      linear_index(position[0] +
                   grid.launch.grid[0] * (position[1] + uint64_t{grid.launch.grid[1]} * position[2])),
      counters(grid.counters.by_block[linear_index]),
      tensor_memory(rank, grid.options.checks),
      shared_(end_of_shared(grid), kPoison),
      shadow_(end_of_shared(grid), rank, grid.options.checks),
      live_warps_(grid.warps_per_block) {
  for (uint32_t index = 0; index < grid.warps_per_block; ++index) warps.emplace_back(*this, index);
}

bool Block::knows_registers_at_launch() const {
  return grid.launch.registers_per_thread != 0 || grid.program.max_registers != 0;
}

// For PTX text only ptxas would know, so assume the most that fits.
uint32_t Block::registers_at_launch() const {
  if (grid.launch.registers_per_thread != 0) return round_up(grid.launch.registers_per_thread, kRegisterUnit);
  if (grid.program.max_registers != 0) return round_up(grid.program.max_registers, kRegisterUnit);
  return std::min(kRegistersPerSm / (grid.warps_per_block * kWarpSize) / kRegisterUnit * kRegisterUnit,
                  kMaxRegisters);
}

void Block::refuse_shared(uint32_t offset, uint32_t bytes) const {
  fail(Fault::Kind::kIllegalAddress, bytes, " bytes at shared address ", Hex{offset},
       " lie outside the block's shared memory, ", Hex{grid.program.shared_begin}, " to ",
       Hex{shared_.size()});
}

Mbarrier& Block::mbarrier(uint32_t offset) {
  if (const auto known = mbarriers_.find(offset); known != mbarriers_.end()) return known->second;
  return mbarriers_.try_emplace(offset, *this, offset, cluster.new_timeline()).first->second;
}

void Block::receive(Warp& warp, const std::shared_ptr<Access>& access) {
  if (&warp.block == this || !grid.checked()) return;
  if (live_warps_ == 0) {
    fail(Fault::Kind::kSynchronisation, "it reaches into rank ", rank, " of the cluster, which has exited");
  }
  require_started(warp);
  must_outlive(warp, access);
}

void Block::require_started(const Warp& visitor) const {
  const auto has_started = [&](const Warp& host) {
    return visitor.clock.covers({warp_timeline(host.index_in_cluster), 1}, &Progress::reached);
  };
  if (std::ranges::none_of(warps, has_started)) {
    fail(Fault::Kind::kSynchronisation, "it reaches into rank ", rank,
         " of the cluster, which may not have started: missing barrier.cluster");
  }
}

void Block::must_outlive(const Warp& warp, const std::shared_ptr<Access>& access) {
  visits_[{&warp, access->instruction}] = access;
}

void Block::record(Warp& warp, const std::shared_ptr<Access>& access, const Footprint& footprint,
                   bool same_value) {
  receive(warp, access);
  shadow_.record(access, footprint, warp.clock, same_value);
  if (!access->writes) return;
  for (const auto& [mask, line] : footprint.spans()) {
    const uint32_t begin = line * Footprint::kLineBytes, end = begin + Footprint::kLineBytes;
    for (auto entry = mbarriers_.lower_bound(begin); entry != mbarriers_.end() && entry->first < end;
         ++entry) {
      if ((mask & Footprint::mask_of(entry->first - begin, sizeof(uint64_t))) != 0) {
        entry->second.overwrite(access);
      }
    }
  }
}

void Block::on_exit(Warp& warp) {
  --live_warps_;
  for (NamedBarrier& barrier : named_barriers) barrier.complete_if_due(live_warps_);
  cluster.on_exit(warp);
  if (live_warps_ != 0) return;
  tensor_memory.check_at_exit();
  if (grid.checked()) check_exit();
  for (Warp& each : warps) each.bulk_stores.drain();
}

void Block::check_exit() {
  for (const auto& [offset, barrier] : mbarriers_) barrier.check_at_exit();
  if (!grid.strict()) return;

  Clock seen;
  for (const Warp& warp : warps) {
    seen.join(warp.clock);
    if (const Access* store = warp.bulk_stores.first_unawaited()) {
      fail(Fault::Kind::kSynchronisation, "missing cp.async.bulk.wait_group: the block exits during ",
           store->describe());
    }
  }
  for (const auto& [visitor, access] : visits_) {
    if (access->is_over_for(seen, &Progress::reached)) continue;
    fail(Fault::Kind::kSynchronisation, "the block may have exited before ", access->describe(),
         " reaches it: it must wait for ", access->rank == rank ? "that" : "its peers", " first");
  }
}

}  // namespace emulator
