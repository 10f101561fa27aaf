// cp.async: each lane copies up to 16 bytes from global to shared memory.
#include <cstring>

#include "instructions/families.h"
#include "machine/memory.h"

namespace emulator {
namespace {

struct LaneCopies {
  std::array<uint32_t, kWarpSize> offsets;
  std::array<const uint8_t*, kWarpSize> sources;
  std::array<uint8_t, kWarpSize> source_bytes;  // the rest is filled with zeros
};

void start_copies(Warp& warp, LaneMask lanes, const LaneCopies& copies, uint32_t bytes) {
  warp.grid.counters.bank_conflicts += count_bank_conflicts(copies.offsets, lanes, bytes);
  const std::shared_ptr<Access> access = warp.new_access(Access::Engine::kCpAsync, true, lanes);
  if (access) {
    access->lane_bytes = bytes;
    access->offsets = copies.offsets;
    Footprint& footprint = warp.grid.empty_footprint();
    for (const int lane : Lanes{lanes}) footprint.add(copies.offsets[lane], bytes);
    warp.block.record(warp, access, footprint);
  }
  const auto perform = [copies, bytes, shared = warp.block.shared_base()](LaneMask due) {
    for (const int lane : Lanes{due}) {
      const uint32_t count = copies.source_bytes[lane];
      if (count != bytes) std::memset(shared + copies.offsets[lane], 0, bytes);
      if (count != 0) copy_lane(shared + copies.offsets[lane], copies.sources[lane], count);
    }
  };
  warp.async_copies.issue(lanes, perform, access, warp.grid.completes_at_issue());
}

void decode_copy(Decoder& decoder) {
  const bool bypasses_l1 = decoder.expect_any({"ca", "cg"}) == "cg";
  decoder.expect_any({"shared", "shared::cta"});
  decoder.expect("global");
  decoder.accept_any({"L2::64B", "L2::128B", "L2::256B"});
  const bool has_policy = decoder.accept("L2::cache_hint");
  const Address to = decoder.address(Space::kShared), from = decoder.address(Space::kGlobal);
  const uint32_t bytes = decoder.immediate(bypasses_l1 ? 16 : 4, 16);
  if (!std::has_single_bit(bytes)) decoder.reject("it copies 4, 8 or 16 bytes");
  Slot source_bytes = decoder.constant(bytes);
  Predicate ignores_source{decoder.constant(0), false};
  if (decoder.operands_left() > has_policy) {
    if (decoder.next_is_predicate()) {
      ignores_source = decoder.predicate();
    } else {
      source_bytes = decoder.source(kB32);
    }
  }
  if (has_policy) decoder.source(kB64);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    const LaneMask ignoring = warp.lanes_where(ignores_source);
    LaneCopies copies{};
    for (const int lane : Lanes{lanes}) {
      copies.offsets[lane] = locate_shared(warp, locate(warp, to, lane), bytes, bytes).offset;
      const uint32_t count = ignoring >> lane & 1 ? 0 : warp[source_bytes][lane];
      if (count > bytes) fail(Fault::Kind::kIllegalInstruction, "it reads ", count, " bytes to copy ", bytes);
      if (count == 0) continue;
      const uint64_t address = locate(warp, from, lane).address;
      require_aligned(address, bytes, "global address");
      copies.sources[lane] = read_global(warp, address, count);
      copies.source_bytes[lane] = count;
    }
    start_copies(warp, lanes, copies, bytes);
  });
}

// Each lane arrives once all its earlier copies are complete, by when its earlier arrivals are due too.
void decode_arrive(Decoder& decoder) {
  decoder.expect("arrive");
  const bool is_counted_at_init = decoder.accept("noinc");
  const Space space =
      decoder.accept_any({"shared", "shared::cta"}).empty() ? Space::kGeneric : Space::kShared;
  decoder.type({"b64"});
  const Address address = decoder.address(space);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    while (lanes != 0) {
      const LaneMask alike = lanes & warp.lanes_like(address.base, *Lanes{lanes});
      Mbarrier& barrier = locate_mbarrier(warp, locate(warp, address, *Lanes{lanes}));
      if (!is_counted_at_init) barrier.expect_arrivals(std::popcount(alike));
      const auto arrive = [&warp, &barrier, alike, count = warp.async_copies.issued()] {
        warp.async_copies.signal(alike, count, barrier.end_of_phase());
        barrier.arrive(std::popcount(alike));
      };
      warp.block.cluster.start_transfer(warp, barrier, arrive, Cluster::Queue::kInOrder);
      lanes &= ~alike;
    }
  });
}

void decode_cp_async(Decoder& decoder) {
  decoder.require_sm(80);
  decoder.expect("async");
  if (decoder.accept("mbarrier")) return decode_arrive(decoder);
  const std::string_view action = decoder.accept_any({"commit_group", "wait_group", "wait_all"});
  if (action.empty()) return decode_copy(decoder);

  const bool commits = action != "wait_group", waits = action != "commit_group";
  const uint32_t groups_left = commits ? 0 : decoder.immediate(0, INT32_MAX);
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    if (commits) warp.async_copies.commit(lanes);
    if (waits) warp.async_copies.wait(lanes, groups_left, warp.clock);
  });
}

}  // namespace

Forms async_copy_forms() { return {{"cp", {decode_cp_async}}}; }

}  // namespace emulator
