#include "machine/launch.h"

#include <algorithm>
#include <list>

#include "machine/cluster.h"
#include "ptx/message.h"

namespace emulator {
namespace {

constexpr uint32_t kLongTurn = 1 << 14, kLongestSeededTurn = 256;
// A poll may be a mere peek, so it takes more than one idle round to show that a transfer is needed.
constexpr uint32_t kIdleRoundsBeforeTransfer = 2;
constexpr uint32_t kIdleRoundsBeforeDeadlock = 2048;
constexpr uint64_t kSilentInstructionsBeforeDeadlock = uint64_t{1} << 26;

uint64_t ravel(const Dim3& index, const Dim3& extents) {
  return index[0] + extents[0] * (index[1] + uint64_t{extents[1]} * index[2]);
}

// Runs clusters one after another, in order. More become resident only while a block spins on global memory.
class Scheduler {
 public:
  explicit Scheduler(Grid& grid) : grid_(grid) {}

  void run() {
    uint32_t idle_rounds = 0;
    uint64_t last_event = 0;  // by the count of instructions
    while (!resident_.empty() || admit()) {
      const uint64_t events = grid_.events;
      bool busy = false;
      for (Cluster& cluster : resident_) busy |= run_round(cluster);
      std::erase_if(resident_, [](const Cluster& cluster) { return cluster.has_exited(); });

      if (grid_.events != events) last_event = grid_.counters.warp_instructions;
      idle_rounds = busy || grid_.events != events ? 0 : idle_rounds + 1;
      const bool stuck = idle_rounds >= kIdleRoundsBeforeDeadlock ||
                         grid_.counters.warp_instructions - last_event > kSilentInstructionsBeforeDeadlock;
      if (idle_rounds < kIdleRoundsBeforeTransfer && !stuck) continue;
      if (complete_a_transfer() || advance_a_parked_warp() || (awaits_other_blocks() && admit())) {
        idle_rounds = 0;
        last_event = grid_.counters.warp_instructions;
      } else if (stuck) {
        report_deadlock();
      }
    }
  }

 private:
  bool admit() {
    const bool has_room = (resident_.size() + 1) * grid_.blocks_per_cluster <= uint64_t(grid_.gpu.sm_count);
    if (!has_room && !resident_.empty()) return false;
    const std::optional<Dim3> position = grid_.launch_cluster();
    if (position) resident_.emplace_back(grid_, *position);
    return position.has_value();
  }

  bool awaits_other_blocks() const {
    return std::ranges::any_of(resident_, [](const Cluster& cluster) {
      return std::ranges::any_of(cluster.blocks, &Block::synchronises_globally);
    });
  }

  // Gives each warp a turn: first to last when late, last to first when eager. Returns whether any is busy.
  bool run_round(Cluster& cluster) {
    const Schedule schedule = grid_.options.schedule;
    const Warp* const parked = parked_warp(cluster);
    turns_.clear();
    for (Block& block : cluster.blocks) {
      for (Warp& warp : block.warps) {
        if (&warp != parked) turns_.push_back(&warp);
      }
    }
    if (schedule == Schedule::kEager) std::ranges::reverse(turns_);

    bool busy = false;
    for (size_t turn = 0; turn < turns_.size(); ++turn) {
      uint32_t budget = kLongTurn;
      if (schedule == Schedule::kSeeded) {
        std::swap(turns_[turn], turns_[turn + grid_.random_below(turns_.size() - turn)]);
        if (grid_.random_below(4) != 0) budget = 1 + grid_.random_below(kLongestSeededTurn);
        if (cluster.transfers_in_flight() != 0 && grid_.random_below(16) == 0) {
          cluster.complete_transfer(grid_.random_below(cluster.transfers_in_flight()));
        }
      }
      const uint64_t before = grid_.counters.warp_instructions;
      const bool cut_short = turns_[turn]->run(budget);
      // A short turn can end in the middle of a spin loop, which is no sign of work.
      busy |= cut_short && grid_.counters.warp_instructions - before >= kLongestSeededTurn / 2;
    }
    return busy;
  }

  bool complete_a_transfer() {
    for (Cluster& cluster : resident_) {
      if (cluster.transfers_in_flight() == 0) continue;
      cluster.complete_transfer(cluster.most_needed_transfer());
      return true;
    }
    return false;
  }

  // The clusters park evenly spaced warps, so that one launch tries as many roles as it has clusters.
  Warp* parked_warp(Cluster& cluster) const {
    if (grid_.options.schedule != Schedule::kParked) return nullptr;
    const uint64_t warps = grid_.blocks_per_cluster * grid_.warps_per_block;
    const uint64_t offset =
        ravel(cluster.position, grid_.clusters) * warps / std::min(volume(grid_.clusters), warps);
    const uint64_t chosen = (grid_.options.seed + offset) % warps;
    return &cluster.blocks[chosen / grid_.warps_per_block].warps[chosen % grid_.warps_per_block];
  }

  // For when nothing else can run. The warp is parked again as soon as it has done something that could end
  // another's wait. Returns whether it has.
  bool advance_a_parked_warp() {
    const uint64_t events = grid_.events;
    for (Cluster& cluster : resident_) {
      Warp* const warp = parked_warp(cluster);
      for (uint32_t budget = kLongTurn; warp && budget != 0 && grid_.events == events; --budget) {
        if (!warp->run(1)) break;
      }
    }
    return grid_.events != events;
  }

  static std::string describe_waits(const Block& block) {
    std::string text;
    for (auto first = block.warps.begin(); first != block.warps.end();) {
      const std::vector<std::string> waits = first->describe_waits();
      const auto end = std::find_if(first, block.warps.end(),
                                    [&](const Warp& warp) { return warp.describe_waits() != waits; });
      const std::string warps = end - first == 1 ? concat("warp ", first->index)
                                                 : concat("warps ", first->index, "-", (end - 1)->index);
      for (const std::string& wait : waits) {
        text += concat("\n  block ", spell(block.position), ", ", warps, " ", wait);
      }
      first = end;
    }
    return text;
  }

  [[noreturn]] void report_deadlock() {
    for (Block& block : resident_.front().blocks) {
      for (Warp& warp : block.warps) warp.run(kLongTurn);  // on to its next poll
    }
    std::string text = "deadlock: no warp can go on";
    for (const Block& block : resident_.front().blocks) text += describe_waits(block);
    if (resident_.size() > 1) {
      text += concat("\n  and ", resident_.size() - 1, " more clusters wait; no other is resident");
    }
    fail(Fault::Kind::kDeadlock, text);
  }

  Grid& grid_;
  std::list<Cluster> resident_;
  std::vector<Warp*> turns_;
};

}  // namespace

Counters run(const Launch& launch, const Gpu& gpu, const Options& options, GlobalMemory& memory) {
  if (!options.execute) return {};
  Grid grid(launch, gpu, options, memory);
  try {
    Scheduler(grid).run();
  } catch (const Fault& fault) {
    fail(fault.kind(), "kernel ", launch.kernel->name, ", ", fault.what());
  }
  return std::move(grid.counters);
}

}  // namespace emulator
