#include "check/shared_shadow.h"

#include "ptx/message.h"

namespace emulator {
namespace {

using Engine = Access::Engine;

int first_byte(Footprint::Mask mask) {
  const uint64_t low = mask, high = mask >> 64;
  return low != 0 ? std::countr_zero(low) : 64 + std::countr_zero(high);
}

Footprint::Mask bytes_of_lane(const Access& access, int lane, const Footprint::Span& span) {
  if ((access.lanes >> lane & 1) == 0) return 0;
  if (access.lane_bytes == 0) return span.mask;
  if (access.offsets[lane] / Footprint::kLineBytes != span.line) return 0;
  return span.mask & Footprint::mask_of(access.offsets[lane] % Footprint::kLineBytes, access.lane_bytes);
}

// Whether each lane of `later` meets only what the same lane of `earlier` touched.
bool stays_within_lanes(const Access& earlier, const Access& later, const Footprint::Span& span) {
  Footprint::Mask touched = 0, shared = 0;
  for (const int lane : Lanes{earlier.lanes}) {
    const Footprint::Mask bytes = bytes_of_lane(earlier, lane, span);
    shared |= touched & bytes;
    touched |= bytes;
  }
  for (const int lane : Lanes{later.lanes}) {
    const Footprint::Mask of_others = shared | (touched & ~bytes_of_lane(earlier, lane, span));
    if ((bytes_of_lane(later, lane, span) & of_others) != 0) return false;
  }
  return true;
}

const char* likely_cause(const Access& earlier, const Access& later) {
  switch (earlier.engine) {
    case Engine::kWgmma:
      return "the stage was released early: wgmma.wait_group, and then a barrier, must come between them";
    case Engine::kTcgen05:
      return "the stage was released early: tcgen05.commit, and a wait on its mbarrier, must come between "
             "them";
    case Engine::kCpAsync: return "cp.async.wait_group, and then a barrier, must come between them";
    case Engine::kTma:
      if (!earlier.writes) {
        return "the store's buffer is reused early: cp.async.bulk.wait_group, and then a barrier, must come "
               "between them";
      }
      [[fallthrough]];
    case Engine::kStAsync:
      return "the wait on its mbarrier is missing, is for another phase, or expected too few bytes";
    default:
      return later.engine == Engine::kThread || earlier.writes
                 ? "no barrier comes between them"
                 : "the stage was released early: no barrier comes between them";
  }
}

}  // namespace

std::string Access::describe() const {
  return concat("the ", writes ? "write" : "read", " by `", instruction->opcode, "` (PTX line ",
                instruction->line, ", rank ", rank, ", warp ", warp, ")");
}

SharedShadow::SharedShadow(uint32_t bytes, uint32_t rank, Checks checks)
    : writes_(checks == Checks::kOff ? 0 : bytes / Footprint::kLineBytes + 1, &arena_),
      reads_(writes_.size(), &arena_),
      rank_(rank),
      strict_(checks == Checks::kStrict) {}

inline uint32_t Progress::* SharedShadow::way_between(const Access& earlier, const Access& later) const {
  const bool needs_fence = later.in_async_proxy() && !earlier.in_async_proxy() && (earlier.writes || strict_);
  return needs_fence ? &Progress::fenced : &Progress::visible;
}

inline bool SharedShadow::follows(const Access& earlier, const Access& later, const WarpClock& clock) const {
  const auto way = way_between(earlier, later);
  return clock.covers(earlier.signalled, way) ||
         (clock.covers(earlier.awaited, way) && clock.all_lanes_know(earlier.awaited, way));
}

SharedShadow::Gap SharedShadow::gap_between(const Access& earlier, const Access& later,
                                            const Footprint::Span& span, const WarpClock& clock) const {
  if (follows(earlier, later, clock)) return Gap::kNone;
  if (!clock.covers(earlier.awaited, way_between(earlier, later))) {
    return earlier.is_over_for(clock) ? Gap::kProxyFence : Gap::kBarrier;
  }
  return stays_within_lanes(earlier, later, span) ? Gap::kNone : Gap::kWarpBarrier;
}

void SharedShadow::report(const Access& earlier, const Access& later, const Footprint::Span& span,
                          Gap gap) const {
  const std::string place = concat(
      "shared address ", Hex{span.line * Footprint::kLineBytes + first_byte(span.mask)}, " of rank ", rank_);
  if (gap == Gap::kProxyFence) {
    fail(Fault::Kind::kSynchronisation, "missing fence.proxy.async: at ", place, " the async proxy follows ",
         earlier.describe(), ", and those threads must fence before they hand the memory over");
  }
  fail(Fault::Kind::kSynchronisation, "race at ", place, ": this ", later.writes ? "write" : "read",
       " is not ordered after ", earlier.describe(), "; ",
       gap == Gap::kWarpBarrier ? "missing bar.warp.sync between lanes of one warp"
                                : likely_cause(earlier, later));
}

// Plain writes overlap only where they stored the same value, and then it is enough to follow one of them.
void SharedShadow::check_read(const Access& access, const Footprint::Span& span, const WarpClock& clock) {
  const Entries& writes = writes_[span.line];
  for (const Entry& write : writes) {
    if ((write.mask & span.mask) == 0 || follows(*write.access, access, clock)) continue;
    if (write.access->strong && access.strong) continue;
    Footprint::Span racing{write.mask & span.mask, span.line};
    const Gap gap = gap_between(*write.access, access, racing, clock);
    if (gap == Gap::kNone) continue;
    for (const Entry& twin : writes) {
      const bool both_plain = !twin.access->strong && !write.access->strong;
      if (both_plain && gap_between(*twin.access, access, racing, clock) == Gap::kNone) {
        racing.mask &= ~twin.mask;
      }
    }
    if (racing.mask != 0) report(*write.access, access, racing, gap);
  }
}

// Whoever follows a read also follows the same warp's earlier ones, so those can be forgotten.
void SharedShadow::retire_reads(const Access& access, const Footprint::Span& span, const WarpClock& clock) {
  for (Entry& read : reads_[span.line]) {
    const Access& earlier = *read.access;
    if (earlier.warp != access.warp || earlier.rank != access.rank || earlier.engine != access.engine) {
      continue;
    }
    if (access.strong && !earlier.strong) continue;
    if (access.is_by_mma() || earlier.is_over_for(clock)) read.mask &= ~span.mask;
  }
}

void SharedShadow::overwrite(Entries& entries, const Access& access, const Footprint::Span& span,
                             const WarpClock& clock, bool tolerated) {
  for (Entry& entry : entries) {
    const Access& earlier = *entry.access;
    const Mask overlap = entry.mask & span.mask;
    if (overlap == 0 || &earlier == &access) continue;
    const Gap gap = follows(earlier, access, clock)
                        ? Gap::kNone
                        : gap_between(earlier, access, {overlap, span.line}, clock);
    if (gap == Gap::kNone) {
      // Another strong access may overtake this one, and must then still follow the plain one.
      if (!access.strong || earlier.strong) entry.mask &= ~span.mask;
    } else if (!(earlier.strong && access.strong) && !(tolerated && earlier.engine == Engine::kThread)) {
      report(earlier, access, {overlap, span.line}, gap);
    }
  }
}

// An entry with no bytes left makes room for the next.
inline void SharedShadow::remember(Entries& entries, const std::shared_ptr<Access>& access, Mask mask) {
  Entry* vacant = nullptr;
  for (Entry& entry : entries) {
    if (entry.access == access) {
      entry.mask |= mask;
      return;
    }
    if (entry.mask == 0 && !vacant) vacant = &entry;
  }
  Entry& entry = vacant ? *vacant : entries.emplace_back();
  entry.mask = mask;
  entry.access = access;
}

void SharedShadow::record(const std::shared_ptr<Access>& access, const Footprint& footprint,
                          const WarpClock& clock, bool same_value) {
  for (const Footprint::Span& span : footprint.spans()) {
    if (access->writes) {
      overwrite(writes_[span.line], *access, span, clock, same_value && !strict_);
      overwrite(reads_[span.line], *access, span, clock, same_value && !strict_);
    } else {
      check_read(*access, span, clock);
      retire_reads(*access, span, clock);
    }
    remember((access->writes ? writes_ : reads_)[span.line], access, span.mask);
  }
}

}  // namespace emulator
