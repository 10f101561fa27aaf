#include "check/clock.h"

namespace emulator {

void Clock::join(const Clock& other) {
  if (other.size() > size()) progress_.resize(other.size());
  for (Timeline timeline = 0; timeline < other.size(); ++timeline) {
    Progress& ours = progress_[timeline];
    const Progress theirs = other.progress_[timeline];
    ours = {std::max(ours.reached, theirs.reached), std::max(ours.visible, theirs.visible),
            std::max(ours.fenced, theirs.fenced), std::max(ours.initialised, theirs.initialised)};
  }
}

void Clock::join_reached(const Clock& other) {
  if (other.size() > size()) progress_.resize(other.size());
  for (Timeline timeline = 0; timeline < other.size(); ++timeline) {
    progress_[timeline].reached = std::max(progress_[timeline].reached, other.progress_[timeline].reached);
  }
}

void WarpClock::release_to(Clock& object, Order order) {
  if (order == Order::kOrdered) {
    object.join(*this);
  } else {
    object.join(released_by_fence_);
    object.join_reached(*this);
  }
  tick();
}

void WarpClock::acquire_from(const Clock& object, Order order) {
  if (order == Order::kOrdered) return join(object);
  awaiting_fence_.join(object);
  join_reached(object);
}

void WarpClock::fence(bool acquires, bool releases) {
  if (acquires) join(awaiting_fence_);
  if (releases) release_to(released_by_fence_, Order::kOrdered);
}

void WarpClock::fence_mbarrier_init() {
  released_by_fence_[own_].initialised = (*this)[own_].initialised = now().time;
  tick();
}

void WarpClock::fence_async_proxy(Timeline others) {
  (*this)[own_].fenced = now().time;
  for (Timeline timeline = others; timeline < size(); ++timeline) {
    (*this)[timeline].fenced = (*this)[timeline].visible;
  }
  tick();
}

}  // namespace emulator
