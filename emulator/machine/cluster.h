#pragma once

#include <deque>
#include <functional>
#include <unordered_map>

#include "machine/block.h"

namespace emulator {

// The blocks that run together, their barrier, and their copies in flight.
class Cluster {
 public:
  Cluster(Grid& grid, const Dim3& position);
  Cluster(const Cluster&) = delete;

  bool has_exited() const { return live_warps_ == 0; }
  void on_exit(Warp& warp);
  Block& block_of_rank(uint32_t rank);
  Timeline new_timeline() { return next_timeline_++; }

  void arrive(Warp& warp, Order order);
  Step wait(Warp& warp);
  bool has_released_memory() const { return has_released_memory_; }  // at a barrier that has completed

  // Asynchronous work of `warp`'s current instruction that ends by signalling `barrier`.
  enum class Queue { kNone, kInOrder };  // kInOrder: it ends after the warp's earlier ones of that kind
  void start_transfer(Warp& warp, Mbarrier& barrier, std::function<void()> complete,
                      Queue queue = Queue::kNone);
  size_t transfers_in_flight() const { return transfers_.size(); }
  // The oldest transfer whose barrier some warp waits on; failing that, the oldest.
  size_t most_needed_transfer() const;
  void complete_transfer(size_t index);

  Grid& grid;
  const Dim3 position;
  std::deque<Block> blocks;
  std::unordered_map<const uint8_t*, Clock> flags;  // what strong stores have released, by location

 private:
  struct Transfer {
    Warp* warp;
    const Instruction* instruction;
    Mbarrier* barrier;
    std::function<void()> complete;
    Queue queue;
  };

  void complete_barrier_if_due();

  uint32_t live_warps_;
  Timeline next_timeline_;
  uint32_t arrived_ = 0, barriers_completed_ = 0;
  Clock arrivals_, completed_;
  bool releases_memory_ = false, has_released_memory_ = false;
  std::deque<Transfer> transfers_;
};

}  // namespace emulator
