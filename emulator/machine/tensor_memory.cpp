#include "machine/tensor_memory.h"

#include <cstring>

#include "machine/warp.h"
#include "ptx/message.h"

namespace emulator {
namespace {

constexpr uint32_t kFewestColumns = 32;

Cells::Columns span_of(uint32_t first, uint32_t count) {
  return ~Cells::Columns() >> (kTensorColumns - count) << first;
}

}  // namespace

void TensorMemory::use_group_of(uint32_t blocks) {
  if (group_ != 0 && group_ != blocks) {
    fail(Fault::Kind::kIllegalInstruction, "the kernel has already used .cta_group::", group_);
  }
  group_ = blocks;
}

// Another block of the SM may hold the first columns, so take the last: no kernel may assume address 0.
std::optional<uint32_t> TensorMemory::allocate(uint32_t count) {
  if (count < kFewestColumns || count > kTensorColumns || !std::has_single_bit(count)) {
    fail(Fault::Kind::kIllegalInstruction, "an allocation is a power of two from 32 to 512 columns, not ",
         count);
  }
  if (!may_allocate_) fail(Fault::Kind::kIllegalInstruction, "the block has relinquished its permit");
  if (count > last_count_) {
    fail(Fault::Kind::kIllegalInstruction, "an allocation of ", count, " columns may not follow one of ",
         last_count_);
  }
  for (uint32_t end = kTensorColumns; end != 0; end -= count) {
    const uint32_t first = end - count;
    if ((allocated_ & span_of(first, count)).any()) continue;
    allocated_ |= span_of(first, count);
    allocations_[first] = last_count_ = count;
    cells_.resize(kTensorColumns * kTensorLanes);
    std::memset(column(first), kPoison, count * kTensorLanes * sizeof(uint32_t));
    return first;
  }
  return std::nullopt;
}

void TensorMemory::free(uint32_t address, uint32_t count) {
  const auto allocation = allocations_.find(address);
  if (allocation == allocations_.end() || allocation->second != count) {
    fail(Fault::Kind::kIllegalAddress, "no allocation of ", count, " columns of tensor memory starts at ",
         Hex{address});
  }
  allocations_.erase(allocation);
  allocated_ &= ~span_of(address, count);
}

void TensorMemory::check_at_exit() const {
  if (allocated_.any()) {
    fail(Fault::Kind::kIllegalInstruction, "missing tcgen05.dealloc: the block exits with ",
         allocated_.count(), " columns of tensor memory");
  }
}

Cells::Columns TensorMemory::columns(uint32_t first, uint32_t count) const {
  if (uint64_t{first} + count > kTensorColumns || (span_of(first, count) & ~allocated_).any()) {
    fail(Fault::Kind::kIllegalAddress, "columns ", first, " to ", first + count - 1,
         " of the tensor memory of rank ", rank_, " are not all allocated");
  }
  return span_of(first, count);
}

std::shared_ptr<TensorAccess> new_tensor_access(Warp& warp, TensorAccess::Kind kind, bool writes) {
  const std::shared_ptr<Access> access = warp.new_access(Access::Engine::kTcgen05, writes, kAllLanes);
  if (!access) return nullptr;
  // FlashAttention-4 never waits for a load, and counts on ptxas to do so before the registers are used.
  if (kind == TensorAccess::Kind::kLoad && !warp.grid.strict()) access->awaited = warp.clock.now();
  return std::make_shared<TensorAccess>(TensorAccess{*access, kind});
}

void access_cells(Warp& warp, TensorMemory& memory, const std::shared_ptr<TensorAccess>& access,
                  const Cells& cells) {
  if (!access) return;
  memory.shadow.check(*access, cells, warp.clock, warp.tensor_order);
  memory.shadow.record(access, cells);
  warp.tensor_order.issue(access);
}

}  // namespace emulator
