#include "machine/named_barrier.h"

#include "machine/block.h"
#include "ptx/message.h"

namespace emulator {

void NamedBarrier::arrive(Warp& warp, std::optional<uint32_t> threads, bool waits, uint32_t votes) {
  if (threads && (*threads == 0 || *threads % kWarpSize != 0)) {
    fail(Fault::Kind::kIllegalInstruction, "a barrier counts whole warps, not ", *threads, " threads");
  }
  const uint32_t whole_block = warp.grid.warps_per_block * kWarpSize;
  if (arrived_ != 0 && threads.value_or(whole_block) != threads_.value_or(whole_block)) {
    fail(Fault::Kind::kSynchronisation, "this barrier is for ", threads.value_or(whole_block),
         " threads, but others have arrived at it for ", threads_.value_or(whole_block));
  }
  threads_ = threads;
  ++arrived_;
  votes_ += votes;
  voters_ += std::popcount(warp.live_lanes());
  warp.clock.release_to(clock_, Order::kOrdered);
  if (waits) {
    waiters_.push_back(&warp);
    warp.waits_at_barrier = this;
  }
  ++warp.grid.events;
  complete_if_due(warp.block.live_warps());
}

void NamedBarrier::complete_if_due(uint32_t live_warps) {
  if (arrived_ == 0 || arrived_ < needed(live_warps)) return;
  for (Warp* warp : waiters_) {
    warp->clock.acquire_from(clock_, Order::kOrdered);
    warp->waits_at_barrier = nullptr;
    warp->barrier_votes = votes_;
    warp->barrier_voters = voters_;
  }
  waiters_.clear();
  clock_.clear();
  arrived_ = votes_ = voters_ = 0;
}

std::string NamedBarrier::describe(uint32_t live_warps) const {
  return concat("waits at a barrier that ", arrived_, " of ", needed(live_warps), " warps have reached");
}

}  // namespace emulator
