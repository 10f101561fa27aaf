#pragma once

#include <string>

#include "check/clock.h"
#include "machine/warp.h"

namespace emulator {

class Block;

// A phase completes when no arrival is pending and no byte is outstanding.
class Mbarrier {
 public:
  Mbarrier(Block& block, uint32_t offset, Timeline timeline)
      : block(block), offset_(offset), timeline_(timeline) {}

  void init(Warp& warp, uint32_t count);
  void invalidate();
  void overwrite(const std::shared_ptr<Access>& write) { overwritten_by_ = write; }
  // Throws unless `warp` may rely on the init. `by_async_proxy`: it asks TMA to signal the barrier.
  void check_usable(Warp& warp, bool by_async_proxy) const;

  uint32_t phase() const { return phase_; }
  Moment end_of_phase() const { return {timeline_, phases_ever_ + 1}; }
  void release(Warp& warp, Order order, LaneMask lanes) { warp.clock.release_to(arrivals_, order, lanes); }
  void release(const Clock& news) { arrivals_.join(news); }
  void arrive(uint32_t count);
  void expect_arrivals(uint32_t count) { pending_ += count; }  // in this phase
  void drop(uint32_t count) { expected_ -= count; }            // from every later phase
  void expect_bytes(int64_t bytes);
  void complete_bytes(int64_t bytes) { expect_bytes(-bytes); }
  // Whether the latest phase of this parity is complete. If so, `warp` acquires it.
  bool test(Warp& warp, uint32_t parity, Order order);

  bool is_awaited() const { return awaited_; }
  void check_at_exit() const;
  std::string describe() const;

  Block& block;
  uint32_t transfers_in_flight = 0;

 private:
  void complete_if_due();

  const uint32_t offset_;
  const Timeline timeline_;
  std::shared_ptr<Access> init_, overwritten_by_;
  bool valid_ = false, awaited_ = false, last_phase_observed_ = true;
  uint32_t phase_ = 0, phases_ever_ = 0;
  int64_t expected_ = 0, pending_ = 0, bytes_ = 0;
  Clock arrivals_, completed_;
};

}  // namespace emulator
