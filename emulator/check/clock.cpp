#include "check/clock.h"

namespace emulator {

void Clock::join(const Clock& other) {
  if (other.size() > size()) progress_.resize(other.size());
  for (Timeline timeline = 0; timeline < other.size(); ++timeline) {
    progress_[timeline].join(other.progress_[timeline]);
  }
}

void Clock::join_reached(const Clock& other) {
  if (other.size() > size()) progress_.resize(other.size());
  for (Timeline timeline = 0; timeline < other.size(); ++timeline) {
    progress_[timeline].reached = std::max(progress_[timeline].reached, other.progress_[timeline].reached);
  }
}

void WarpClock::synchronise_lanes() {
  among_lanes_ = at(own_);
  unsynchronised_ = 0;
  tick();
}

// Lanes cannot vouch for accesses that others of their warp have made since they last met.
void WarpClock::publish(Clock& object, LaneMask lanes) {
  Progress own = at(own_);
  if ((unsynchronised_ & ~lanes) != 0) {
    own.visible = among_lanes_.visible;
    own.fenced = std::min(own.fenced, own.visible);
  }
  own.join(object.at(own_));
  object.join(*this);
  object[own_] = own;
}

void WarpClock::release_to(Clock& object, Order order, LaneMask lanes) {
  if (order == Order::kOrdered) {
    publish(object, lanes);
    unsynchronised_ &= ~lanes;
  } else {
    object.join(released_by_fence_);
    object.join_reached(*this);
  }
  tick();
}

void WarpClock::acquire_from(const Clock& object, Order order) {
  if (order == Order::kOrdered) {
    join(object);
    among_lanes_.join(object.at(own_));
  } else {
    awaiting_fence_.join(object);
    join_reached(object);
  }
}

void WarpClock::fence(bool acquires, bool releases, LaneMask lanes) {
  if (acquires) acquire_from(awaiting_fence_, Order::kOrdered);
  if (releases) publish(released_by_fence_, lanes);
  tick();
}

void WarpClock::fence_mbarrier_init() {
  released_by_fence_[own_].initialised = (*this)[own_].initialised = now().time;
  tick();
}

void WarpClock::fence_async_proxy(Timeline others, LaneMask lanes) {
  const uint32_t covered = (unsynchronised_ & ~lanes) != 0 ? among_lanes_.visible : now().time;
  (*this)[own_].join({.fenced = covered});
  among_lanes_.fenced = among_lanes_.visible;
  for (Timeline timeline = others; timeline < size(); ++timeline) {
    (*this)[timeline].fenced = (*this)[timeline].visible;
  }
  tick();
}

}  // namespace emulator
