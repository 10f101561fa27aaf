#include "driver/memory.h"

#include "driver/driver.h"
#include "driver/pages.h"

namespace emulator::driver {

void Block::map() {
  if (!mapped) pages::poison(base, bytes);
  mapped = true;
}

void Block::free_on_host() {
  if (std::exchange(live_on_host, false) && pool) pool->begin_free(bytes);
}

BlockPtr Memory::allocate(Block::Kind kind, Context& context, uint64_t bytes, Pool* pool) {
  require_value(bytes > 0, "an allocation cannot be empty");
  if (pool) {
    pool->lend(bytes);
  } else if (kind != Block::Kind::kPinnedHost) {
    context.device->take(bytes);
  } else {
    require(bytes <= context.device->gpu.memory_bytes, CUDA_ERROR_OUT_OF_MEMORY);
  }
  const auto block =
      std::make_shared<Block>(Block{kind, &context, pool, pages::reserve(bytes), bytes, ++allocations_});
  blocks_.emplace(block->base, block);
  return block;
}

BlockPtr Memory::find(uint64_t address) const {
  auto entry = blocks_.upper_bound(address);
  if (entry == blocks_.begin()) return nullptr;
  const BlockPtr& block = (--entry)->second;
  return block->holds(address, 1) ? block : nullptr;
}

void Memory::free(const BlockPtr& block) {
  block->live_on_device = block->mapped = false;
  if (block->kind == Block::Kind::kGraph || find(block->base) != block) return;
  block->free_on_host();
  if (block->pool) {
    block->pool->end_free(block->bytes);
  } else if (block->kind != Block::Kind::kPinnedHost) {
    block->context->device->allocated_bytes -= block->bytes;
  }
  pages::release(block->base, block->bytes);
  blocks_.erase(block->base);
}

void Memory::release_all(const Context& context) {
  for (const auto& [base, block] : std::map(blocks_)) {
    const bool owned = block->kind == Block::Kind::kDevice || block->kind == Block::Kind::kPinnedHost;
    if (owned && block->context == &context) free(block);
  }
}

GraphAllocation::~GraphAllocation() {
  block->kind = Block::Kind::kStreamOrdered;
  if (!block->live_on_device) state().memory.free(block);
}

std::optional<Allocation> ContextMemory::find(uint64_t address) {
  const BlockPtr block = state().memory.find(address);
  if (!block || !block->live_on_device) return std::nullopt;
  if (block->kind == Block::Kind::kDevice && block->context != &context_) return std::nullopt;
  if (block->kind != Block::Kind::kPinnedHost && block->context->device != context_.device)
    return std::nullopt;
  block->map();
  return Allocation{block->base, block->bytes};
}

}  // namespace emulator::driver
