#include "check/shared_shadow.h"

#include "ptx/message.h"

namespace emulator {
namespace {

using Engine = Access::Engine;

int first_byte(Footprint::Mask mask) {
  const uint64_t low = mask, high = mask >> 64;
  return low != 0 ? std::countr_zero(low) : 64 + std::countr_zero(high);
}

const char* likely_cause(const Access& earlier, const Access& later) {
  switch (earlier.engine) {
    case Engine::kWgmma:
      return "the stage was released early: wgmma.wait_group, and then a barrier, must come between them";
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
    : lines_(checks == Checks::kOff ? 0 : bytes / Footprint::kLineBytes + 1),
      rank_(rank),
      strict_(checks == Checks::kStrict) {}

bool SharedShadow::is_ordered(const Access& earlier, const Access& later, const Clock& clock) const {
  const bool needs_fence = later.in_async_proxy() && !earlier.in_async_proxy() && (earlier.writes || strict_);
  return earlier.is_over_for(clock, needs_fence ? &Progress::fenced : &Progress::visible);
}

void SharedShadow::report(const Access& earlier, const Access& later, Footprint::Span span,
                          const Clock& clock) const {
  const std::string place = concat(
      "shared address ", Hex{span.line * Footprint::kLineBytes + first_byte(span.mask)}, " of rank ", rank_);
  if (earlier.is_over_for(clock)) {
    fail(Fault::Kind::kSynchronisation, "missing fence.proxy.async: at ", place, " the async proxy follows ",
         earlier.describe(), ", and that warp must fence before it hands the memory over");
  }
  fail(Fault::Kind::kSynchronisation, "race at ", place, ": this ", later.writes ? "write" : "read",
       " is not ordered after ", earlier.describe(), "; ", likely_cause(earlier, later));
}

// Plain writes overlap only where they stored the same value, and then it is enough to follow one of them.
void SharedShadow::check_read(const Access& access, Footprint::Span span, const Clock& clock) {
  const std::vector<Entry>& writes = lines_[span.line].writes;
  for (const Entry& write : writes) {
    Mask racing = write.mask & span.mask;
    if (racing == 0 || (write.access->strong && access.strong) || is_ordered(*write.access, access, clock))
      continue;
    for (const Entry& twin : writes) {
      if (!twin.access->strong && !write.access->strong && is_ordered(*twin.access, access, clock)) {
        racing &= ~twin.mask;
      }
    }
    if (racing != 0) report(*write.access, access, {racing, span.line}, clock);
  }
}

// Whoever follows a read also follows the same warp's earlier ones, so those can be forgotten.
void SharedShadow::retire_reads(const Access& access, Footprint::Span span, const Clock& clock) {
  for (Entry& read : lines_[span.line].reads) {
    const Access& earlier = *read.access;
    if (earlier.warp != access.warp || earlier.rank != access.rank || earlier.engine != access.engine)
      continue;
    if (access.strong && !earlier.strong) continue;
    if (access.engine == Engine::kWgmma || earlier.is_over_for(clock)) read.mask &= ~span.mask;
  }
}

void SharedShadow::overwrite(std::vector<Entry>& entries, const Access& access, Footprint::Span span,
                             const Clock& clock, bool tolerated) {
  for (Entry& entry : entries) {
    if ((entry.mask & span.mask) == 0 || entry.access.get() == &access) continue;
    const Access& earlier = *entry.access;
    if (is_ordered(earlier, access, clock)) {
      // Another strong access may overtake this one, and must then still follow the plain one.
      if (!access.strong || earlier.strong) entry.mask &= ~span.mask;
    } else if (!(earlier.strong && access.strong) && !(tolerated && earlier.engine == Engine::kThread)) {
      report(earlier, access, {entry.mask & span.mask, span.line}, clock);
    }
  }
}

void SharedShadow::record(const std::shared_ptr<Access>& access, const Footprint& footprint,
                          const Clock& clock, bool same_value) {
  const auto is_empty = [](const Entry& entry) { return entry.mask == 0; };
  for (const Footprint::Span span : footprint.spans()) {
    Line& line = lines_[span.line];
    if (access->writes) {
      overwrite(line.writes, *access, span, clock, same_value && !strict_);
      overwrite(line.reads, *access, span, clock, same_value && !strict_);
      std::erase_if(line.writes, is_empty);
    } else {
      check_read(*access, span, clock);
      retire_reads(*access, span, clock);
    }
    std::erase_if(line.reads, is_empty);

    std::vector<Entry>& entries = access->writes ? line.writes : line.reads;
    const auto own = std::ranges::find(entries, access, &Entry::access);
    if (own != entries.end()) {
      own->mask |= span.mask;
    } else {
      entries.push_back({span.mask, access});
    }
  }
}

}  // namespace emulator
