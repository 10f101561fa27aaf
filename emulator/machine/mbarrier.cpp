#include "machine/mbarrier.h"

#include "machine/block.h"
#include "ptx/message.h"

namespace emulator {
namespace {

constexpr int64_t kMaxCount = (1 << 20) - 1;

}  // namespace

void Mbarrier::init(Warp& warp, uint32_t count) {
  if (count == 0 || count > kMaxCount) {
    fail(Fault::Kind::kIllegalInstruction, "an mbarrier counts from 1 to ", kMaxCount, " arrivals, not ",
         count);
  }
  invalidate();
  valid_ = last_phase_observed_ = true;
  init_ = warp.new_access(Access::Engine::kThread, true, kAllLanes);
  overwritten_by_.reset();
  expected_ = pending_ = count;
  phase_ = bytes_ = 0;
  arrivals_.clear();
  completed_.clear();
  ++warp.grid.events;
}

void Mbarrier::invalidate() {
  if (block.grid.checked() && transfers_in_flight != 0) {
    fail(Fault::Kind::kSynchronisation, "a copy in flight has yet to signal ", describe());
  }
  valid_ = false;
}

void Mbarrier::check_usable(Warp& warp, bool by_async_proxy) const {
  const auto refuse = [&](const auto&... why) {
    fail(Fault::Kind::kSynchronisation, "the mbarrier at shared address ", Hex{offset_}, " of rank ",
         block.rank, why...);
  };
  if (!valid_) refuse(" is not initialised");
  if (overwritten_by_) refuse(" was destroyed by ", overwritten_by_->describe());
  if (!init_) return;

  const bool fenced = init_->is_over_for(warp.clock, &Progress::initialised) ||
                      init_->is_over_for(warp.clock, &Progress::fenced);
  if (fenced) return;
  const bool needs_fence = by_async_proxy || &warp.block != &block;
  const bool visible =
      init_->is_over_for(warp.clock, warp.grid.strict() ? &Progress::visible : &Progress::reached);
  if (visible && !(needs_fence && warp.grid.strict())) return;
  const bool lacks_only_fence = needs_fence && init_->is_over_for(warp.clock, &Progress::reached);
  refuse(" is used before its init (PTX line ", init_->instruction->line, ") is visible: missing ",
         lacks_only_fence ? "fence.mbarrier_init" : "barrier", " after the init");
}

void Mbarrier::arrive(uint32_t count) {
  if (count == 0 || count > pending_) {
    fail(Fault::Kind::kSynchronisation, "too many arrivals: ", count, " more on ", describe());
  }
  if (!last_phase_observed_ && block.grid.strict()) {
    fail(Fault::Kind::kSynchronisation, "an arrival on ", describe(),
         " before any wait saw the last phase end");
  }
  pending_ -= count;
  complete_if_due();
}

void Mbarrier::expect_bytes(int64_t bytes) {
  bytes_ += bytes;
  if (std::abs(bytes_) > kMaxCount) {
    fail(Fault::Kind::kIllegalInstruction, "the byte count overflows on ", describe());
  }
  complete_if_due();
}

void Mbarrier::complete_if_due() {
  ++block.grid.events;
  if (pending_ != 0 || bytes_ != 0) return;
  completed_.join(arrivals_);
  completed_.include(end_of_phase());
  ++phase_;
  ++phases_ever_;
  pending_ = expected_;
  awaited_ = last_phase_observed_ = false;
}

bool Mbarrier::test(Warp& warp, uint32_t parity, Order order) {
  if (parity == phase_ % 2) {
    awaited_ = true;
    return false;
  }
  last_phase_observed_ = true;
  warp.clock.acquire_from(completed_, order);
  return true;
}

void Mbarrier::check_at_exit() const {
  if (transfers_in_flight != 0) {
    fail(Fault::Kind::kSynchronisation, "the block exits while a copy in flight has yet to signal ",
         describe());
  }
  if (valid_ && (bytes_ < 0 || (bytes_ > 0 && block.grid.strict()))) {
    fail(Fault::Kind::kSynchronisation, "the block exits with wrong expected bytes on ", describe());
  }
}

std::string Mbarrier::describe() const {
  std::string text = concat("the mbarrier at shared address ", Hex{offset_}, " of rank ", block.rank,
                            " (phase ", phase_, ", ", pending_, " of ", expected_, " arrivals pending");
  if (bytes_ > 0) text += concat(", ", bytes_, " expected bytes have not come");
  if (bytes_ < 0) text += concat(", ", -bytes_, " more bytes came than were expected");
  return text + ")";
}

}  // namespace emulator
