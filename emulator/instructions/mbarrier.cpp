// mbarrier. The state that an arrival returns is the number of the phase that it counted towards.
#include "instructions/families.h"
#include "machine/memory.h"

namespace emulator {
namespace {

Order decode_order(Decoder& decoder, std::string_view ordered) {
  const bool relaxed = decoder.accept_any({ordered, "relaxed"}) == "relaxed";
  if (decoder.accept_any({"cta", "cluster"}) == "cluster" || relaxed) decoder.require_sm(90);
  return relaxed ? Order::kRelaxed : Order::kOrdered;
}

Address decode_address(Decoder& decoder, bool may_be_remote) {
  const Space space = decoder.space();
  if (space != Space::kGeneric && space != Space::kShared &&
      !(may_be_remote && space == Space::kSharedCluster)) {
    decoder.reject("the mbarrier cannot be in that state space");
  }
  return decoder.address(space);
}

// Only arrivals and byte counts may go to another block.
Location own_location(Warp& warp, const Address& address, int lane) {
  Location location = locate(warp, address, lane);
  if (location.space == Space::kSharedCluster) location.space = Space::kShared;
  return location;
}

Mbarrier& signalled_barrier(Warp& warp, const Address& address, int lane) {
  Mbarrier& barrier = locate_mbarrier(warp, locate(warp, address, lane));
  if (&barrier.block != &warp.block) {
    barrier.block.receive(warp, warp.new_access(Access::Engine::kThread, true, 1u << lane));
  }
  return barrier;
}

void decode_init(Decoder& decoder) {
  const Address address = decode_address(decoder, false);
  const Slot count = decoder.source(kB32);
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      const SharedLocation place =
          locate_shared(warp, own_location(warp, address, lane), sizeof(uint64_t), sizeof(uint64_t));
      warp.block.mbarrier(place.offset).init(warp, warp[count][lane]);
    }
  });
}

void decode_inval(Decoder& decoder) {
  const Address address = decode_address(decoder, false);
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) locate_mbarrier(warp, own_location(warp, address, lane)).invalidate();
  });
}

void decode_arrive(Decoder& decoder, bool drops) {
  const bool expects_bytes = decoder.accept("expect_tx");
  if (expects_bytes) decoder.require_sm(90);
  const bool must_not_complete = !expects_bytes && decoder.accept("noComplete");
  const Order order = decode_order(decoder, "release");
  // An arrival in another block returns nothing, and may leave the operand out.
  const Slot state = decoder.peek().kind == Operand::Kind::kAddress ? kSink : decoder.destination(kB64);
  const Address address = decode_address(decoder, state == kSink);
  const Slot bytes = expects_bytes ? decoder.source(kB32) : decoder.constant(0);
  const Slot count =
      !expects_bytes && decoder.operands_left() != 0 ? decoder.source(kB32) : decoder.constant(1);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      Mbarrier& barrier = signalled_barrier(warp, address, lane);
      const uint32_t phase = barrier.phase(), arrivals = warp[count][lane];
      barrier.release(warp, order, lanes);
      if (expects_bytes) barrier.expect_bytes(static_cast<uint32_t>(warp[bytes][lane]));
      if (drops) barrier.drop(arrivals);
      barrier.arrive(arrivals);
      if (must_not_complete && barrier.phase() != phase) {
        fail(Fault::Kind::kIllegalInstruction, "a .noComplete arrival completed the phase");
      }
      warp[state][lane] = phase;
    }
  });
}

// expect_tx and complete_tx
void decode_bytes(Decoder& decoder, int sign) {
  decoder.require_sm(90);
  decode_order(decoder, "relaxed");
  const Address address = decode_address(decoder, true);
  const Slot bytes = decoder.source(kB32);
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      signalled_barrier(warp, address, lane)
          .expect_bytes(sign * int64_t{static_cast<uint32_t>(warp[bytes][lane])});
    }
  });
}

// test_wait and try_wait. Neither suspends the warp here, so a kernel that does not loop on them fails.
void decode_wait(Decoder& decoder, bool may_suspend) {
  if (may_suspend) decoder.require_sm(90);
  const bool by_parity = decoder.accept("parity");
  const Order order = decode_order(decoder, "acquire");
  const Slot result = decoder.destination(kPredicate);
  const Address address = decode_address(decoder, false);
  const Slot phase = decoder.source(by_parity ? kB32 : kB64);
  if (may_suspend && decoder.operands_left() != 0) decoder.source(kB32);  // a time limit

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    const Mbarrier* incomplete = nullptr;
    for (LaneMask remaining = lanes; remaining != 0;) {
      const int first = *Lanes{remaining};
      const LaneMask alike = remaining & warp.lanes_like(address.base, first) & warp.lanes_like(phase, first);
      Mbarrier& barrier = locate_mbarrier(warp, own_location(warp, address, first));
      const bool complete = barrier.test(warp, warp[phase][first] & 1, order);
      warp.set_predicate(result, alike, complete ? kAllLanes : 0);
      if (!complete) incomplete = &barrier;
      remaining &= ~alike;
    }
    if (!incomplete) return Step::kNext;
    return warp.wait(Step::kYield, [incomplete] { return "waits on " + incomplete->describe(); });
  });
}

void decode_mbarrier(Decoder& decoder) {
  decoder.require_sm(80);
  decoder.type({"b64"});
  const std::string_view action = decoder.expect_any(
      {"init", "inval", "arrive", "arrive_drop", "expect_tx", "complete_tx", "test_wait", "try_wait"});
  if (action == "init") return decode_init(decoder);
  if (action == "inval") return decode_inval(decoder);
  if (action.starts_with("arrive")) return decode_arrive(decoder, action == "arrive_drop");
  if (action.ends_with("_tx")) return decode_bytes(decoder, action == "expect_tx" ? 1 : -1);
  decode_wait(decoder, action == "try_wait");
}

}  // namespace

Forms mbarrier_forms() { return {{"mbarrier", {decode_mbarrier}}}; }

}  // namespace emulator
