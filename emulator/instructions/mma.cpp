// mma.sync: one warp multiplies fragments that it holds in registers.
#include "instructions/families.h"
#include "instructions/mma_types.h"
#include "machine/block.h"
#include "machine/tensor_core.h"

namespace emulator {
namespace {

constexpr int kColumns = 8;

void decode_mma(Decoder& decoder) {
  decoder.expect_sync_aligned();
  const int depth =
      std::stoi(std::string(decoder.expect_any({"m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"}).substr(6)));
  decoder.expect("row");
  decoder.expect("col");
  const MmaTypes types = MmaTypes::decode(decoder);
  decoder.type({types.d.name});
  decoder.require_sm(types.a.bits == 8 ? 89 : 80);
  const int depth_bytes = depth * types.a.bytes();
  if (depth_bytes != kMmaDepthBytes && depth_bytes != kMmaDepthBytes / 2) {
    decoder.reject("there is no such shape for .", types.a.name);
  }

  const Accumulators d{types.d.format, decoder.destinations(kB32, types.d.bytes())};
  const std::vector<Slot> a = decoder.sources(kB32, depth_bytes / 8),
                          b = decoder.sources(kB32, depth_bytes / 16);
  const Accumulators c{types.d.format, decoder.sources(kB32, types.d.bytes())};
  const std::string mode = concat("mma m16n8k", depth, " ", types.a.name, " into ", types.d.name);

  decoder.emit([=](Warp& warp, LaneMask) {
    warp.grid.counters.modes.insert(mode);
    warp.block.counters.tensor_flops += 2 * kMmaRows * kColumns * depth;
    MatrixBuffer<kMmaRows> a_values;
    MatrixBuffer<kColumns> b_values;
    multiply_accumulate(warp, d, gather_fragments(warp, a, kMmaRows, *types.a.format, a_values.data()),
                        gather_fragments(warp, b, kColumns, *types.b.format, b_values.data()), &c, kColumns,
                        depth);
  });
}

}  // namespace

Forms mma_forms() { return {{"mma", {decode_mma}}}; }

}  // namespace emulator
