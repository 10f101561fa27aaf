#include "machine/cluster.h"

#include "ptx/message.h"

namespace emulator {

Cluster::Cluster(Grid& grid, const Dim3& position)
    : grid(grid),
      position(position),
      live_warps_(grid.blocks_per_cluster * grid.warps_per_block),
      next_timeline_(first_mbarrier_timeline(live_warps_)) {
  for (uint32_t rank = 0; rank < grid.blocks_per_cluster; ++rank) blocks.emplace_back(*this, rank);
}

Block& Cluster::block_of_rank(uint32_t rank) {
  if (rank >= blocks.size()) {
    fail(Fault::Kind::kIllegalAddress, "a cluster of ", blocks.size(), " has no block of rank ", rank);
  }
  return blocks[rank];
}

// A warp that has exited no longer holds up the barrier, but it releases nothing to it.
void Cluster::on_exit(Warp& warp) {
  --live_warps_;
  if (warp.cluster_arrivals > barriers_completed_) --arrived_;
  arrivals_.join_reached(warp.clock);
  complete_barrier_if_due();
}

void Cluster::arrive(Warp& warp, Order order) {
  if (warp.cluster_arrivals != warp.cluster_waits) {
    fail(Fault::Kind::kSynchronisation, "missing barrier.cluster.wait: the warp arrives twice");
  }
  ++warp.cluster_arrivals;
  ++arrived_;
  ++grid.events;
  warp.clock.release_to(arrivals_, order);
  releases_memory_ |= order == Order::kOrdered || warp.clock.has_fenced();
  complete_barrier_if_due();
}

void Cluster::complete_barrier_if_due() {
  if (arrived_ == 0 || arrived_ != live_warps_) return;
  arrived_ = 0;
  ++barriers_completed_;
  completed_ = arrivals_;
  has_released_memory_ = releases_memory_;
}

Step Cluster::wait(Warp& warp) {
  if (warp.cluster_waits == barriers_completed_) {
    return warp.wait(Step::kBlocked, [this] {
      return concat("waits at the cluster's barrier, where ", arrived_, " of ", live_warps_,
                    " warps have arrived");
    });
  }
  ++warp.cluster_waits;
  warp.clock.acquire_from(completed_, Order::kOrdered);
  return Step::kNext;
}

void Cluster::start_transfer(Warp& warp, Mbarrier& barrier, std::function<void()> complete, Queue queue) {
  ++barrier.transfers_in_flight;
  transfers_.push_back({&warp, &warp.instruction(), &barrier, std::move(complete), queue});
  if (grid.completes_at_issue()) complete_transfer(transfers_.size() - 1);
}

size_t Cluster::most_needed_transfer() const {
  const auto needed =
      std::ranges::find_if(transfers_, [](const Transfer& each) { return each.barrier->is_awaited(); });
  return needed == transfers_.end() ? 0 : needed - transfers_.begin();
}

void Cluster::complete_transfer(size_t index) {
  const Transfer transfer = std::move(transfers_[index]);
  transfers_.erase(transfers_.begin() + index);
  while (transfer.queue == Queue::kInOrder && index-- != 0) {
    if (transfers_[index].queue != Queue::kInOrder || transfers_[index].warp != transfer.warp) continue;
    complete_transfer(index);
    break;
  }
  --transfer.barrier->transfers_in_flight;
  try {
    transfer.complete();
  } catch (const Fault& fault) {
    transfer.warp->blame(fault, *transfer.instruction);
  }
}

}  // namespace emulator
