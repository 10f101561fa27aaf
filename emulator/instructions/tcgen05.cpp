// tcgen05: what its instructions share, and its waits and fences.
#include "instructions/tcgen05.h"

namespace emulator {
namespace {

void decode_wait(Decoder& decoder, TensorAccess::Kind kind) {
  decoder.expect_sync_aligned();
  decoder.emit([=](Warp& warp, LaneMask) { warp.tensor_order.wait(kind, warp.clock.now()); });
}

void decode_relinquish(Decoder& decoder) {
  const uint32_t size = decode_group_size(decoder);
  decoder.expect_sync_aligned();
  decoder.emit([=](Warp& warp, LaneMask) {
    blocks_of_group(warp, size);
    warp.block.tensor_memory.relinquish();
  });
}

void decode_tcgen05(Decoder& decoder) {
  require_tcgen05(decoder);
  for (const char* form : {"cp", "shift", "sp", "ws", "block_scale", "red", "ashift"}) {
    if (decoder.has(form)) decoder.reject("tcgen05's .", form, " is not emulated");
  }
  const std::string_view action =
      decoder.expect_any({"alloc", "dealloc", "relinquish_alloc_permit", "ld", "st", "mma", "commit",
                          "wait::ld", "wait::st", "fence::before_thread_sync", "fence::after_thread_sync"});
  if (action == "alloc" || action == "dealloc") return decode_tensor_allocation(decoder, action == "alloc");
  if (action == "relinquish_alloc_permit") return decode_relinquish(decoder);
  if (action == "ld" || action == "st") return decode_tensor_move(decoder, action == "st");
  if (action == "mma") return decode_tensor_mma(decoder);
  if (action == "commit") return decode_tensor_commit(decoder);
  if (action == "wait::ld") return decode_wait(decoder, TensorAccess::Kind::kLoad);
  if (action == "wait::st") return decode_wait(decoder, TensorAccess::Kind::kStore);
  if (action == "fence::before_thread_sync") {
    return decoder.emit([](Warp& warp, LaneMask) { warp.tensor_order.fence_before_sync(warp.clock.now()); });
  }
  decoder.emit([](Warp& warp, LaneMask) { warp.tensor_order.fence_after_sync(warp.clock); });
}

}  // namespace

void require_tcgen05(const Decoder& decoder) {
  const Target& target = decoder.target();
  if (target.suffix == 0 || target.sm < 100 || target.sm >= 120) {
    decoder.reject("needs a target such as sm_100f or sm_110a, not ", target.name());
  }
}

uint32_t decode_group_size(Decoder& decoder) {
  return decoder.expect_any({"cta_group::1", "cta_group::2"}).back() - '0';
}

std::vector<Block*> blocks_of_group(Warp& warp, uint32_t size) {
  warp.block.tensor_memory.use_group_of(size);
  if (size == 1) return {&warp.block};
  Cluster& cluster = warp.block.cluster;
  if (cluster.blocks.size() % 2 != 0) {
    fail(Fault::Kind::kIllegalInstruction, ".cta_group::2 needs a cluster of pairs of blocks, not of ",
         cluster.blocks.size());
  }
  return {&cluster.blocks[warp.block.rank & ~1], &cluster.blocks[warp.block.rank | 1]};
}

TensorAddress tensor_address(Warp& warp, const Address& address, LaneMask lanes) {
  return TensorAddress(warp.uniform(address.base, lanes, 32, "the address in tensor memory") +
                       address.offset);
}

Forms tcgen05_forms() { return {{"tcgen05", {decode_tcgen05}}}; }

}  // namespace emulator
