// Barriers of a warp, a block and a cluster, and fences.
#include "instructions/families.h"
#include "machine/cluster.h"

namespace emulator {
namespace {

using Gather = Instruction::Gather;

void decode_warp_barrier(Decoder& decoder) {
  decoder.expect("sync");
  decoder.gather_members();
  decoder.emit([](Warp& warp, LaneMask) { warp.clock.synchronise_lanes(); });
}

void decode_cluster_barrier(Decoder& decoder) {
  decoder.require_sm(90);
  decoder.accept("aligned");
  decoder.gather(Gather::kWarp);
  if (decoder.expect_any({"arrive", "wait"}) == "wait") {
    decoder.accept("acquire");
    return decoder.emit([](Warp& warp, LaneMask) { return warp.block.cluster.wait(warp); });
  }
  const Order order =
      decoder.accept_any({"release", "relaxed"}) == "relaxed" ? Order::kRelaxed : Order::kOrdered;
  decoder.emit([=](Warp& warp, LaneMask) { warp.block.cluster.arrive(warp, order); });
}

void arrive(Warp& warp, LaneMask lanes, Slot number, std::optional<Slot> count, bool waits, uint32_t votes) {
  const uint64_t index = warp.uniform(number, lanes, 32, "the barrier");
  if (index >= warp.block.named_barriers.size()) {
    fail(Fault::Kind::kIllegalInstruction, "there is no barrier ", index);
  }
  std::optional<uint32_t> threads;
  if (count) threads = warp.uniform(*count, lanes, 32, "the barrier's thread count");
  warp.block.named_barriers[index].arrive(warp, threads, waits, votes);
}

void decode_block_barrier(Decoder& decoder) {
  decoder.accept("cta");
  if (decoder.mnemonic() == "barrier") decoder.accept("aligned");
  decoder.gather(Gather::kWarp);
  const std::string_view action = decoder.expect_any({"sync", "arrive", "red"});
  const bool waits = action != "arrive", reduces = action == "red";
  const std::string_view reduction = reduces ? decoder.expect_any({"popc", "and", "or"}) : "";
  const bool counts = reduction == "popc", needs_all = reduction == "and";
  Slot result = kSink;
  if (reduces) result = decoder.destination(counts ? decoder.type({"u32"}) : decoder.type({"pred"}));
  const Slot number = decoder.source(kB32);
  std::optional<Slot> count;
  if (!waits || decoder.operands_left() > reduces) count = decoder.source(kB32);
  const Predicate vote = reduces ? decoder.predicate() : Predicate{decoder.constant(0), false};

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    if (!warp.is_at_barrier) {
      arrive(warp, lanes, number, count, waits, std::popcount(warp.lanes_where(vote) & lanes));
    }
    warp.is_at_barrier = warp.waits_at_barrier != nullptr;
    if (warp.is_at_barrier) {
      return warp.wait(Step::kBlocked,
                       [&warp] { return warp.waits_at_barrier->describe(warp.block.live_warps()); });
    }
    const uint32_t votes = warp.barrier_votes;
    for (const int lane : Lanes{lanes}) {
      warp[result][lane] = counts ? votes : needs_all ? votes == warp.barrier_voters : votes != 0;
    }
    return Step::kNext;
  });
}

// bar and barrier
void decode_barrier(Decoder& decoder) {
  if (decoder.mnemonic() == "bar" && decoder.accept("warp")) return decode_warp_barrier(decoder);
  if (decoder.mnemonic() == "barrier" && decoder.accept("cluster")) return decode_cluster_barrier(decoder);
  decode_block_barrier(decoder);
}

// By the manual a fence serves wherever it lies between two accesses. Strict checks want it in the warp that
// made the first, unless that was a copy whose end an mbarrier signalled.
void fence_async_proxy(Warp& warp, LaneMask lanes) {
  const uint32_t warps = warp.grid.blocks_per_cluster * warp.grid.warps_per_block;
  warp.clock.fence_async_proxy(warp.grid.strict() ? first_mbarrier_timeline(warps) : 0, lanes);
}

void decode_proxy_fence(Decoder& decoder) {
  if (decoder.expect_any({"async", "alias"}) == "alias") return decoder.emit_nothing();
  decoder.require_sm(90);
  if (decoder.accept_any({"global", "shared::cta", "shared::cluster"}) == "global") {
    return decoder.emit_nothing();
  }
  decoder.emit(fence_async_proxy);
}

void decode_fence(Decoder& decoder) {
  if (decoder.accept("proxy")) return decode_proxy_fence(decoder);
  if (decoder.accept("mbarrier_init")) {
    decoder.require_sm(90);
    decoder.expect("release");
    decoder.expect("cluster");
    return decoder.emit([](Warp& warp, LaneMask) { warp.clock.fence_mbarrier_init(); });
  }
  const std::string_view order = decoder.accept_any({"sc", "acq_rel", "acquire", "release"});
  if (decoder.expect_any({"cta", "cluster", "gpu", "sys"}) == "cluster") decoder.require_sm(90);
  const bool acquires = order != "release", releases = order != "acquire";
  decoder.emit([=](Warp& warp, LaneMask lanes) { warp.clock.fence(acquires, releases, lanes); });
}

void decode_membar(Decoder& decoder) {
  decoder.expect_any({"cta", "gl", "sys"});
  decoder.emit([](Warp& warp, LaneMask lanes) { warp.clock.fence(true, true, lanes); });
}

}  // namespace

Forms barrier_forms() {
  return {{"bar", {decode_barrier}},
          {"barrier", {decode_barrier}},
          {"fence", {decode_fence}},
          {"membar", {decode_membar}}};
}

}  // namespace emulator
