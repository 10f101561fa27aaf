#pragma once

#include <bitset>

#include "check/shared_shadow.h"

namespace emulator {

// A block's tensor memory. Every access covers whole strips of 16 lanes.
constexpr uint32_t kTensorLanes = 128, kTensorColumns = 512, kStripLanes = 16;
constexpr uint32_t kStrips = kTensorLanes / kStripLanes;

// A set of cells of tensor memory: the same columns of each of some strips.
struct Cells {
  using Columns = std::bitset<kTensorColumns>;
  static constexpr uint32_t kAllStrips = (1 << kStrips) - 1;

  uint32_t strips = 0;  // a mask
  Columns columns;
};

// One instruction's use of tensor memory.
struct TensorAccess : Access {
  enum class Kind { kAlloc, kDealloc, kLoad, kStore, kMma };

  Kind kind;
  uint64_t pipeline = 0;  // of an MMA's write: its accumulator and shape
  Moment fenced = {};     // by the tcgen05.fence::before_thread_sync that followed it
};

// How a warp's tcgen05 waits and fences tie its use of tensor memory to its clock.
class TensorOrder {
 public:
  void issue(const std::shared_ptr<TensorAccess>& access);
  void wait(TensorAccess::Kind kind, Moment now);
  void fence_before_sync(Moment now);
  void fence_after_sync(const Clock& clock) { known_at_fence_ = clock; }
  // What its asynchronous operations are sure to follow.
  const Clock& known_at_fence() const { return known_at_fence_; }

 private:
  std::vector<std::shared_ptr<TensorAccess>> unfenced_;
  Clock known_at_fence_;
};

// Remembers the latest accesses to each cell of a block's tensor memory, and finds races with them.
class TensorShadow {
 public:
  TensorShadow(uint32_t rank, Checks checks) : rank_(rank), strict_(checks == Checks::kStrict) {}

  // Throws unless `access` is ordered after all that it conflicts with.
  void check(const TensorAccess& access, const Cells& cells, const Clock& clock,
             const TensorOrder& order) const;
  void record(const std::shared_ptr<TensorAccess>& access, const Cells& cells);

 private:
  struct Entry {
    Cells::Columns columns;
    std::shared_ptr<TensorAccess> access;
  };

  // What is missing between two accesses that meet, or null.
  const char* gap_between(const TensorAccess& earlier, const TensorAccess& later, const Clock& clock,
                          const Clock& known_at_fence) const;

  std::array<std::vector<Entry>, kStrips> strips_;
  uint32_t rank_;
  bool strict_;
};

}  // namespace emulator
