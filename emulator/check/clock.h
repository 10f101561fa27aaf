#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ptx/program.h"

namespace emulator {

// Something whose progress is counted: a warp, a warp's queue of MMAs, or the phases of an mbarrier.
using Timeline = uint32_t;

// Reaches time 1 when the previous kernel has ended.
constexpr Timeline kPreviousKernel = 0;
constexpr Timeline warp_timeline(uint32_t warp_in_cluster) { return 1 + 2 * warp_in_cluster; }
constexpr Timeline mma_timeline(uint32_t warp_in_cluster) { return 2 + 2 * warp_in_cluster; }
constexpr Timeline first_mbarrier_timeline(uint32_t warps_in_cluster) {
  return warp_timeline(warps_in_cluster);
}

struct Moment {
  Timeline timeline = 0;
  uint32_t time = UINT32_MAX;  // never

  bool is_set() const { return time != UINT32_MAX; }
};

// How far along one timeline things are known to have happened. The ways of knowing differ in strength.
struct Progress {
  uint32_t reached = 0;      // executed; relaxed synchronisation tells no more than this
  uint32_t visible = 0;      // its memory accesses are ordered before ours
  uint32_t fenced = 0;       // and a fence.proxy.async has followed them
  uint32_t initialised = 0;  // a fence.mbarrier_init has followed its mbarrier.inits

  void join(const Progress& other) {
    *this = {std::max(reached, other.reached), std::max(visible, other.visible),
             std::max(fenced, other.fenced), std::max(initialised, other.initialised)};
  }
};

// A vector clock over the timelines of one cluster.
class Clock {
 public:
  Timeline size() const { return progress_.size(); }

  Progress& operator[](Timeline timeline) {
    if (timeline >= size()) progress_.resize(timeline + 1);
    return progress_[timeline];
  }

  Progress at(Timeline timeline) const { return timeline < size() ? progress_[timeline] : Progress{}; }

  bool covers(Moment moment, uint32_t Progress::* way = &Progress::visible) const {
    return moment.timeline < size() && progress_[moment.timeline].*way >= moment.time;
  }

  void include(Moment moment) { (*this)[moment.timeline].join({moment.time, moment.time}); }

  void join(const Clock& other);
  void join_reached(const Clock& other);
  void clear() { progress_.clear(); }

 private:
  std::vector<Progress> progress_;
};

enum class Order { kRelaxed, kOrdered };  // kOrdered: release or acquire, whichever applies

// One warp's place in the happens-before order, and how fences and barriers move it. Its lanes share all
// that they learn of other warps, but know of each other's accesses only through a barrier.
class WarpClock : public Clock {
 public:
  // `lanes_differ`: false treats the warp as one thread.
  WarpClock(Timeline own, bool lanes_differ) : own_(own), lanes_differ_(lanes_differ) { include({own, 1}); }

  Moment now() { return {own_, (*this)[own_].visible}; }

  // These lanes access shared memory, or see their copies complete.
  void note_access(LaneMask lanes) { unsynchronised_ |= lanes_differ_ ? lanes : 0; }
  void synchronise_lanes();
  // For a moment that the clock covers: whether each lane knows of it.
  bool all_lanes_know(Moment moment, uint32_t Progress::* way) const {
    return !lanes_differ_ || moment.timeline != own_ || among_lanes_.*way >= moment.time;
  }

  void release_to(Clock& object, Order order, LaneMask lanes = kAllLanes);
  void acquire_from(const Clock& object, Order order);
  bool has_fenced() const { return released_by_fence_.at(own_).reached != 0; }

  void fence(bool acquires, bool releases, LaneMask lanes);
  void fence_mbarrier_init();
  // Covers this warp's own accesses, and those that it has seen on the timelines from `others` on.
  void fence_async_proxy(Timeline others, LaneMask lanes);

 private:
  void tick() { include({own_, now().time + 1}); }
  void publish(Clock& object, LaneMask lanes);

  Timeline own_;
  bool lanes_differ_;
  Progress among_lanes_;         // of its own timeline
  LaneMask unsynchronised_ = 0;  // the lanes with accesses that the others may not know of
  Clock released_by_fence_;      // what a relaxed signal carries
  Clock awaiting_fence_;         // what relaxed waits have observed
};

}  // namespace emulator
