#include "machine/async_groups.h"

namespace emulator {

void CopyGroups::Copy::complete(LaneMask lanes) {
  if ((lanes & unperformed) != 0) perform(lanes & unperformed);
  unperformed &= ~lanes;
}

void CopyGroups::issue(LaneMask lanes, Perform perform, std::shared_ptr<Access> access, bool at_once) {
  copies_.push_back({issued_++, committed_, lanes, lanes, std::move(perform), std::move(access)});
  if (at_once) copies_.back().complete(lanes);
}

void CopyGroups::commit(LaneMask lanes) {
  for (const int lane : Lanes{lanes}) ++committed_[lane];
}

void CopyGroups::wait(LaneMask lanes, uint32_t groups_left, WarpClock& clock) {
  for (Copy& copy : copies_) {
    if ((lanes & copy.unawaited) == 0) continue;
    LaneMask due = 0;
    for (const int lane : Lanes{lanes & copy.unawaited}) {
      due |= LaneMask{committed_[lane] - copy.group[lane] > groups_left} << lane;
    }
    copy.complete(due);
    clock.note_access(due);
    copy.unawaited &= ~due;
    if (copy.unawaited == 0 && copy.access) copy.access->awaited = clock.now();
  }
  // An mbarrier may yet tell other warps of a cp.async, so it stays for as long as the shadow remembers it.
  std::erase_if(copies_, [](const Copy& copy) {
    const bool may_be_signalled = copy.access.use_count() > 1 &&
                                  copy.access->engine == Access::Engine::kCpAsync &&
                                  !copy.access->signalled.is_set();
    return copy.unawaited == 0 && !may_be_signalled;
  });
}

void CopyGroups::signal(LaneMask lanes, uint64_t count, Moment phase) {
  for (Copy& copy : copies_) {
    if (copy.number >= count) break;
    copy.complete(lanes);
    if (copy.unperformed == 0 && copy.access && !copy.access->signalled.is_set()) {
      copy.access->signalled = phase;
    }
  }
  // A kernel that only signals never waits, so drop the copies that the shadow has forgotten.
  std::erase_if(copies_,
                [](const Copy& copy) { return copy.unperformed == 0 && copy.access.use_count() <= 1; });
}

void MmaGroups::issue(std::function<void()> perform, bool at_once) {
  pending_.push_back({committed_, std::move(perform)});
  if (at_once) drain();
}

void MmaGroups::commit() {
  ++committed_;
  open_access.reset();
}

void MmaGroups::complete(uint32_t groups) {
  for (; !pending_.empty() && pending_.front().group < groups; pending_.pop_front()) {
    pending_.front().perform();
  }
}

}  // namespace emulator
