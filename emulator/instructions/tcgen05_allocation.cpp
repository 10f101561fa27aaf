// tcgen05.alloc and dealloc. A warp of each block of a pair asks, and the first waits for the second: the
// manual says that it may, and promises no order for it.
#include <cstring>

#include "instructions/tcgen05.h"

namespace emulator {
namespace {

using Kind = TensorAccess::Kind;
using Group = std::vector<Block*>;

TensorMemory::Request& request_of(Block* block) { return *block->tensor_memory.request; }

// The blocks of a pair allocate in step, so both have room or neither.
bool allocate(const Group& group) {
  const std::shared_ptr<TensorAccess> access =
      new_tensor_access(*request_of(group.front()).warp, Kind::kAlloc, true);
  if (access) {
    access->awaited = request_of(group.front()).warp->clock.now();
    access->signalled = request_of(group.back()).warp->clock.now();
  }
  for (Block* block : group) {
    TensorMemory& memory = block->tensor_memory;
    const std::optional<uint32_t> first = memory.allocate(memory.request->count);
    if (!first) return false;
    memory.request->address = *first;
    if (access)
      memory.shadow.record(access, {Cells::kAllStrips, memory.columns(*first, memory.request->count)});
  }
  return true;
}

// Each warp must follow every use of the columns, in both blocks.
void deallocate(const Group& group) {
  for (Block* block : group) {
    TensorMemory& memory = block->tensor_memory;
    const auto [address, count] = std::pair(memory.request->address, memory.request->count);
    const Cells cells{Cells::kAllStrips, memory.columns(address, count)};
    memory.free(address, count);
    for (Block* asker : group) {
      Warp& warp = *request_of(asker).warp;
      const std::shared_ptr<TensorAccess> access = new_tensor_access(warp, Kind::kDealloc, true);
      try {
        if (access) memory.shadow.check(*access, cells, warp.clock, warp.tensor_order);
      } catch (const Fault& fault) {
        warp.blame(fault, *access->instruction);
      }
    }
  }
}

Step serve(Warp& warp, const Group& group) {
  for (Block* block : group) {
    if (block->tensor_memory.request && !request_of(block).is_served) continue;
    return warp.wait(Step::kBlocked, [rank = block->rank] {
      return concat("waits for a warp of rank ", rank, " to join it");
    });
  }
  const TensorMemory::Request &even = request_of(group.front()), &odd = request_of(group.back());
  if (even.allocates != odd.allocates || even.count != odd.count || even.address != odd.address) {
    fail(Fault::Kind::kIllegalInstruction, "the two blocks of the pair ask for different things");
  }
  if (!even.allocates) {
    deallocate(group);
  } else if (!allocate(group)) {
    return warp.wait(Step::kBlocked, [count = even.count] {
      return concat("waits for ", count, " columns of tensor memory to be free");
    });
  }
  for (Block* block : group) request_of(block).is_served = true;
  ++warp.grid.events;
  return Step::kNext;
}

// Once it gives kNext, `request` holds the answer.
Step ask(Warp& warp, uint32_t group_size, TensorMemory::Request& request) {
  const Group group = blocks_of_group(warp, group_size);
  std::optional<TensorMemory::Request>& pending = warp.block.tensor_memory.request;
  if (!pending) {
    pending = request;
    warp.grid.events += group_size == 2;
    if (warp.grid.strict()) {
      for (Block* block : group) block->require_started(warp);
    }
  }
  if (pending->warp != &warp) {
    return warp.wait(Step::kBlocked, [] { return "waits for another warp's allocation or deallocation"; });
  }
  if (!pending->is_served && serve(warp, group) == Step::kBlocked) {
    if (group_size == 1) pending.reset();  // another warp may yet free the columns
    return Step::kBlocked;
  }
  request = *std::exchange(pending, std::nullopt);
  return Step::kNext;
}

// The whole warp stores the address, so that every lane may read it at once.
void store_address(Warp& warp, const Address& slot, uint32_t address) {
  warp.uniform(slot.base, kAllLanes, 32, "where the address goes");
  Location location = locate(warp, slot, 0);
  if (location.space == Space::kSharedCluster) location.space = Space::kShared;
  const uint32_t offset = locate_shared(warp, location, sizeof address, sizeof address).offset;
  if (const std::shared_ptr<Access> access = warp.new_access(Access::Engine::kThread, true, kAllLanes)) {
    // Triton goes on to let TMA write there, with no proxy fence.
    if (!warp.grid.strict()) access->engine = Access::Engine::kTcgen05;
    warp.block.record(warp, access, warp.grid.footprint_of(offset, sizeof address));
  }
  std::memcpy(warp.block.shared_base() + offset, &address, sizeof address);
  warp.clock.synchronise_lanes();
}

}  // namespace

void decode_tensor_allocation(Decoder& decoder, bool allocates) {
  const uint32_t group_size = decode_group_size(decoder);
  decoder.expect_sync_aligned();
  decoder.type({"b32"});
  const Address slot = allocates
                           ? decoder.address(decoder.accept("shared::cta") ? Space::kShared : Space::kGeneric)
                           : Address{};
  const Slot address = allocates ? decoder.constant(0) : decoder.source(kB32), count = decoder.source(kB32);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    if (lanes != kAllLanes) fail(Fault::Kind::kIllegalInstruction, "it needs all 32 threads of the warp");
    TensorMemory::Request request{&warp, allocates, uint32_t(warp.uniform(address, lanes, 32, "the address")),
                                  uint32_t(warp.uniform(count, lanes, 32, "the number of columns"))};
    const Step step = ask(warp, group_size, request);
    if (step == Step::kNext && allocates) store_address(warp, slot, request.address);
    return step;
  });
}

}  // namespace emulator
