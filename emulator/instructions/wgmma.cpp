// wgmma: each warp of a warpgroup multiplies its 16 rows of A by all of B, asynchronously.
#include <charconv>

#include "instructions/families.h"
#include "instructions/mma_types.h"
#include "machine/shared_matrix.h"

namespace emulator {
namespace {

struct Wgmma {
  MmaTypes types;
  int columns = 0, depth = 0;
  Accumulators d = {};
  std::vector<Slot> a_fragments = {};  // empty when A is in shared memory
  Slot a_descriptor = 0, b_descriptor = 0;
  Predicate keeps_d = {};
  float scale = 1;
  bool a_k_major = true, b_k_major = true;
};

// The warps of the warpgroup.
auto warpgroup_of(Warp& warp) {
  const uint32_t first = warp.index / kWarpsPerWarpgroup * kWarpsPerWarpgroup;
  if ((first + kWarpsPerWarpgroup) * kWarpSize > warp.grid.threads_per_block) {
    fail(Fault::Kind::kIllegalInstruction, "wgmma needs a whole warpgroup of 128 threads");
  }
  const auto begin = warp.block.warps.begin() + first;
  return std::ranges::subrange(begin, begin + kWarpsPerWarpgroup);
}

// On hardware a group completes for the whole warpgroup, though the manual promises it only to the warp that
// waits.
Timeline timeline_of(Warp& warp) {
  return mma_timeline((warp.grid.strict() ? warp : warpgroup_of(warp).front()).index_in_cluster);
}

SharedMatrix::Layout read_descriptor(Warp& warp, Slot slot, bool k_major) {
  const uint64_t descriptor = warp.uniform(slot, kAllLanes, 64, "a matrix descriptor");
  if ((descriptor >> 49 & 7) != 0) {
    fail(Fault::Kind::kIllegalInstruction, "a descriptor's base offset is not emulated");
  }
  constexpr uint32_t kSwizzleBytes[] = {0, 128, 64, 32};
  return SharedMatrix::Layout::of_descriptor(descriptor, kSwizzleBytes[descriptor >> 62], k_major);
}

SharedMatrix shared_operand(Warp& warp, const Wgmma& mma, bool is_a) {
  const Type& type = is_a ? mma.types.a : mma.types.b;
  const SharedMatrix::Layout layout = is_a ? read_descriptor(warp, mma.a_descriptor, mma.a_k_major)
                                           : read_descriptor(warp, mma.b_descriptor, mma.b_k_major);
  warp.grid.counters.modes.insert("wgmma " + std::string(type.name) + (is_a ? " A " : " B ") + layout.name());
  if (!is_a) return {warp.block, layout, *type.format, 0, mma.columns};
  return {warp.block, layout, *type.format, int(warp.index % kWarpsPerWarpgroup * kMmaRows), kMmaRows};
}

void record_reads(Warp& warp, const std::optional<SharedMatrix>& a, const SharedMatrix& b) {
  std::shared_ptr<Access>& access = warp.mmas.open_access;
  if (!access) {
    access = warp.new_access(Access::Engine::kWgmma, false, kAllLanes);
    access->awaited = {timeline_of(warp), warp.mmas.committed() + 1};
  }
  Footprint& footprint = warp.grid.empty_footprint();
  if (a) a->add_to(footprint);
  b.add_to(footprint);
  warp.block.record(warp, access, footprint);
}

void issue(Warp& warp, const Wgmma& mma) {
  warpgroup_of(warp);
  const uint32_t group = warp.mmas.committed();
  warp.mma_registers.lend(mma.d.registers, warp.instruction(), group, mma.columns);
  warp.mma_registers.lend(mma.a_fragments, warp.instruction(), group, 0);

  warp.block.counters.tensor_flops += 2 * kMmaRows * mma.columns * mma.depth;
  Counters& counters = warp.grid.counters;
  if (mma.types.d.bits == 16) counters.modes.insert("wgmma f16 accumulators");
  std::optional<SharedMatrix> a;
  if (mma.a_fragments.empty()) {
    a = shared_operand(warp, mma, true);
  } else {
    counters.modes.insert("wgmma " + std::string(mma.types.a.name) + " A registers");
  }
  SharedMatrix b = shared_operand(warp, mma, false);
  if (warp.grid.checked()) record_reads(warp, a, b);

  const bool keeps_d = warp.lanes_where(mma.keeps_d) & 1;
  auto perform = [&warp, &mma, a = std::move(a), b = std::move(b), keeps_d] {
    MatrixBuffer<kMmaRows> a_values;
    MatrixBuffer<kMaxMmaColumns> b_values;
    const MatrixView a_view =
        a ? a->read(a_values.data())
          : gather_fragments(warp, mma.a_fragments, kMmaRows, *mma.types.a.format, a_values.data());
    multiply_accumulate(warp, mma.d, a_view, b.read(b_values.data()), keeps_d ? &mma.d : nullptr, mma.columns,
                        mma.depth, mma.scale);
  };
  warp.mmas.issue(std::move(perform), warp.grid.completes_at_issue());
}

// The four warps' shares complete together, so that none reads a stage that another's wait has freed.
Step wait(Warp& warp, uint32_t groups_left) {
  if (warp.mmas.committed() <= groups_left) return Step::kNext;
  const uint32_t groups = warp.mmas.committed() - groups_left;
  for (const Warp& sibling : warpgroup_of(warp)) {
    if (sibling.mmas.committed() >= groups) continue;
    return warp.wait(Step::kBlocked, [index = sibling.index] {
      return concat("waits for warp ", index, " to commit the same wgmma group");
    });
  }
  for (Warp& sibling : warpgroup_of(warp)) sibling.mmas.complete(groups);
  warp.mma_registers.retire(groups);
  warp.clock.include({timeline_of(warp), groups});
  return Step::kNext;
}

int decode_sign(Decoder& decoder) {
  const int sign = decoder.immediate(-1, 1);
  if (sign == 0) decoder.reject("an input is scaled by 1 or -1");
  return sign;
}

void decode_mma_async(Decoder& decoder) {
  const std::string_view shape = decoder.expect_prefix("m64n");
  Wgmma mma{MmaTypes::decode(decoder)};
  std::from_chars(shape.begin(), shape.end(), mma.columns);
  mma.depth = kMmaDepthBytes / mma.types.a.bytes();
  if (shape != concat(mma.columns, "k", mma.depth) || mma.columns <= 0 || mma.columns > kMaxMmaColumns ||
      mma.columns % 8 != 0) {
    decoder.reject("there is no such shape for .", mma.types.a.name);
  }

  mma.d = {mma.types.d.format, decoder.destinations(kB32, mma.columns * mma.types.d.bytes() / 8)};
  if (decoder.peek().kind == Operand::Kind::kVector) {
    mma.a_fragments = decoder.sources(kB32, 4);
  } else {
    mma.a_descriptor = decoder.source(kB64);
  }
  mma.b_descriptor = decoder.source(kB64);
  mma.keeps_d = decoder.predicate();
  mma.scale = decode_sign(decoder) * decode_sign(decoder);
  if (mma.types.a.bits == 16) {  // no other type can be transposed
    if (mma.a_fragments.empty()) mma.a_k_major = decoder.immediate(0, 1) == 0;
    mma.b_k_major = decoder.immediate(0, 1) == 0;
  }
  decoder.mark_as_mma(mma.d.registers);
  decoder.mark_as_mma(mma.a_fragments);
  decoder.emit([mma](Warp& warp, LaneMask) { issue(warp, mma); });
}

void decode_wgmma(Decoder& decoder) {
  if (decoder.target().name() != "sm_90a") {
    decoder.reject("needs sm_90a, but the target is ", decoder.target().name());
  }
  decoder.expect_sync_aligned();
  const std::string_view action = decoder.expect_any({"mma_async", "fence", "commit_group", "wait_group"});
  if (action == "mma_async") return decode_mma_async(decoder);
  if (action == "fence") return decoder.emit([](Warp& warp, LaneMask) { warp.mma_registers.fence(); });
  if (action == "commit_group") {
    return decoder.emit([](Warp& warp, LaneMask) {
      warp.mmas.commit();
      ++warp.grid.events;
    });
  }
  const uint32_t groups_left = decoder.immediate(0, INT32_MAX);
  decoder.emit([=](Warp& warp, LaneMask) { return wait(warp, groups_left); });
}

}  // namespace

Forms wgmma_forms() { return {{"wgmma", {decode_wgmma}}}; }

}  // namespace emulator
