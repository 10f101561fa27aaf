#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace emulator {

// Something whose progress is counted: a warp, a warp's queue of wgmmas, or the phases of an mbarrier.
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
};

// A vector clock over the timelines of one cluster.
class Clock {
 public:
  Timeline size() const { return progress_.size(); }

  Progress& operator[](Timeline timeline) {
    if (timeline >= size()) progress_.resize(timeline + 1);
    return progress_[timeline];
  }

  bool covers(Moment moment, uint32_t Progress::* way = &Progress::visible) const {
    return moment.timeline < size() && progress_[moment.timeline].*way >= moment.time;
  }

  void include(Moment moment) {
    Progress& progress = (*this)[moment.timeline];
    progress.reached = std::max(progress.reached, moment.time);
    progress.visible = std::max(progress.visible, moment.time);
  }

  void join(const Clock& other);
  void join_reached(const Clock& other);
  void clear() { progress_.clear(); }

 private:
  std::vector<Progress> progress_;
};

enum class Order { kRelaxed, kOrdered };  // kOrdered: release or acquire, whichever applies

// One warp's place in the happens-before order, and how fences and barriers move it.
class WarpClock : public Clock {
 public:
  explicit WarpClock(Timeline own) : own_(own) { include({own, 1}); }

  Moment now() { return {own_, (*this)[own_].visible}; }

  void release_to(Clock& object, Order order);
  void acquire_from(const Clock& object, Order order);
  bool has_fenced() const { return released_by_fence_.size() != 0; }

  void fence(bool acquires, bool releases);
  void fence_mbarrier_init();
  // Covers this warp's own accesses, and those that it has seen on the timelines from `others` on.
  void fence_async_proxy(Timeline others);

 private:
  void tick() { include({own_, now().time + 1}); }

  Timeline own_;
  Clock released_by_fence_;  // what a relaxed signal carries
  Clock awaiting_fence_;     // what relaxed waits have observed
};

}  // namespace emulator
