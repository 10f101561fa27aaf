#pragma once

#include <optional>
#include <string>
#include <vector>

#include "machine/warp.h"

namespace emulator {

// One of a block's 16 hardware barriers. It counts whole warps.
class NamedBarrier {
 public:
  // With no `threads`, every warp that has not exited takes part. `votes` is for bar.red.
  void arrive(Warp& warp, std::optional<uint32_t> threads, bool waits, uint32_t votes);
  void complete_if_due(uint32_t live_warps);
  std::string describe(uint32_t live_warps) const;

 private:
  uint32_t needed(uint32_t live_warps) const { return threads_ ? *threads_ / kWarpSize : live_warps; }

  std::optional<uint32_t> threads_;
  uint32_t arrived_ = 0, votes_ = 0, voters_ = 0;
  std::vector<Warp*> waiters_;
  Clock clock_;
};

}  // namespace emulator
