#include "check/tensor_shadow.h"

#include "ptx/message.h"

namespace emulator {
namespace {

using Kind = TensorAccess::Kind;

constexpr const char* kNoBarrier = "no barrier comes between them";

// tcgen05's fences compose with relaxed synchronisation too.
bool follows(const Clock& clock, Moment moment) { return clock.covers(moment, &Progress::reached); }

bool by_one_warp(const Access& a, const Access& b) { return a.rank == b.rank && a.warp == b.warp; }

}  // namespace

void TensorOrder::issue(const std::shared_ptr<TensorAccess>& access) {
  // A warp may never fence, so drop what the shadow has forgotten.
  std::erase_if(unfenced_, [](const auto& each) { return each.use_count() == 1; });
  unfenced_.push_back(access);
}

void TensorOrder::wait(Kind kind, Moment now) {
  for (const auto& access : unfenced_) {
    if (access->kind == kind && !access->awaited.is_set()) access->awaited = now;
  }
}

void TensorOrder::fence_before_sync(Moment now) {
  for (const auto& access : unfenced_) {
    if (access->awaited.is_set()) access->fenced = now;
  }
  std::erase_if(unfenced_, [](const auto& each) { return each->fenced.is_set(); });
}

const char* TensorShadow::gap_between(const TensorAccess& earlier, const TensorAccess& later,
                                      const Clock& clock, const Clock& known_at_fence) const {
  if (earlier.kind == Kind::kAlloc) {
    // A pair's alloc need not block, and has each block signal the other: so neither may leave too soon.
    if (strict_ && later.kind == Kind::kDealloc &&
        !(follows(clock, earlier.awaited) && follows(clock, earlier.signalled))) {
      return "each block of a pair must hear from the other between alloc and dealloc";
    }
    return earlier.is_over_for(clock, &Progress::reached) ? nullptr : kNoBarrier;
  }
  const Clock& fenced_clock = strict_ && later.kind != Kind::kDealloc ? known_at_fence : clock;
  Moment handed_over = earlier.awaited;

  if (earlier.kind == Kind::kMma) {
    if (later.kind == Kind::kMma) {
      // The manual orders MMAs of one accumulator and shape. CUTLASS's attention also counts on an MMA
      // having read its A before the thread's next one overwrites it.
      const bool is_pipelined = earlier.writes && earlier.pipeline == later.pipeline;
      if (by_one_warp(earlier, later) && (is_pipelined || !earlier.writes || !strict_)) return nullptr;
      if (is_pipelined && follows(fenced_clock, earlier.fenced)) return nullptr;
    }
    if (!follows(clock, earlier.awaited)) {
      return "tcgen05.commit, and a wait on its mbarrier, must come between them";
    }
  } else {
    if (!earlier.awaited.is_set()) {
      return earlier.writes ? "tcgen05.wait::st, and a barrier if the warps differ, must come between them"
                            : "tcgen05.wait::ld, and a barrier if the warps differ, must come between them";
    }
    if (by_one_warp(earlier, later)) return nullptr;
    if (!follows(clock, earlier.awaited)) {
      return earlier.writes ? "no barrier comes between its tcgen05.wait::st and this"
                            : "no barrier comes between its tcgen05.wait::ld and this";
    }
    if (strict_) handed_over = earlier.fenced;
    if (!follows(clock, handed_over)) {
      return "missing tcgen05.fence::before_thread_sync between its wait and the barrier";
    }
  }
  return follows(fenced_clock, handed_over) ? nullptr
                                            : "missing tcgen05.fence::after_thread_sync after the barrier";
}

void TensorShadow::check(const TensorAccess& access, const Cells& cells, const Clock& clock,
                         const TensorOrder& order) const {
  for (const int strip : Lanes{cells.strips}) {
    for (const auto& [columns, earlier] : strips_[strip]) {
      if (!(earlier->writes || access.writes) || (columns & cells.columns).none()) continue;
      const char* gap = gap_between(*earlier, access, clock, order.known_at_fence());
      if (!gap) continue;
      uint32_t column = 0;
      while (!(columns[column] && cells.columns[column])) ++column;
      fail(Fault::Kind::kSynchronisation, "race in the tensor memory of rank ", rank_, " at lane ",
           strip * kStripLanes, ", column ", column, ": this is not ordered after ", earlier->describe(),
           "; ", gap);
    }
  }
}

// Whoever follows a write follows all before it, and whoever follows a read follows the warp's earlier ones.
void TensorShadow::record(const std::shared_ptr<TensorAccess>& access, const Cells& cells) {
  const Cells::Columns others = ~cells.columns;
  for (const int strip : Lanes{cells.strips}) {
    std::vector<Entry>& entries = strips_[strip];
    for (auto& [columns, earlier] : entries) {
      const bool reads_again =
          !earlier->writes && earlier->kind == access->kind && by_one_warp(*earlier, *access);
      if (access->writes || reads_again) columns &= others;
    }
    std::erase_if(entries, [](const Entry& entry) { return entry.columns.none(); });
    entries.push_back({cells.columns, access});
  }
}

}  // namespace emulator
