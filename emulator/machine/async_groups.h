#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "check/shared_shadow.h"
#include "ptx/program.h"

namespace emulator {

// A warp's copies that complete through commit_group and wait_group. Each lane has its own groups.
class CopyGroups {
 public:
  using Perform = std::function<void(LaneMask)>;

  // `access` is null when nothing is checked.
  void issue(LaneMask lanes, Perform perform, std::shared_ptr<Access> access, bool at_once);
  void commit(LaneMask lanes);
  void wait(LaneMask lanes, uint32_t groups_left, WarpClock& clock);

  uint64_t issued() const { return issued_; }
  // Completes these lanes' share of the first `count` copies ever issued, and tells an mbarrier's phase.
  void signal(LaneMask lanes, uint64_t count, Moment phase);
  void drain() { signal(kAllLanes, issued_, {}); }
  const Access* first_unawaited() const { return copies_.empty() ? nullptr : copies_.front().access.get(); }

 private:
  struct Copy {
    uint64_t number;
    std::array<uint32_t, kWarpSize> group;
    LaneMask unperformed, unawaited;
    Perform perform;
    std::shared_ptr<Access> access;

    void complete(LaneMask lanes);
  };

  std::deque<Copy> copies_;
  std::array<uint32_t, kWarpSize> committed_{};
  uint64_t issued_ = 0;
};

// A warp's wgmmas or tcgen05 MMAs, which complete in order.
class MmaGroups {
 public:
  uint32_t committed() const { return committed_; }  // also the number of the open group

  void issue(std::function<void()> perform, bool at_once);
  void commit();
  void complete(uint32_t groups);
  void drain() { complete(UINT32_MAX); }

  std::shared_ptr<Access> open_access;  // stands for the reads of the whole open group

 private:
  struct Mma {
    uint32_t group;
    std::function<void()> perform;
  };

  std::deque<Mma> pending_;
  uint32_t committed_ = 0;
};

}  // namespace emulator
