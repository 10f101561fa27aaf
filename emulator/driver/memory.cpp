#include "driver/memory.h"

#include "driver/driver.h"
#include "driver/pages.h"

namespace emulator::driver {

void Block::map() {
  if (!mapped) pages::poison(base, bytes);
  mapped = true;
}

BlockPtr Memory::allocate(Block::Kind kind, Context& context, uint64_t bytes) {
  require_value(bytes > 0, "an allocation cannot be empty");
  Device& device = *context.device;
  const auto fits = [&] { return bytes <= device.gpu.memory_bytes - device.allocated_bytes; };
  if (!fits()) state().work.complete_all();  // frees may be waiting in a stream
  require(fits(), CUDA_ERROR_OUT_OF_MEMORY);

  const auto block =
      std::make_shared<Block>(Block{kind, &context, pages::reserve(bytes), bytes, ++allocations_});
  blocks_.emplace(block->base, block);
  if (kind != Block::Kind::kPinnedHost) device.allocated_bytes += bytes;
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
  block->live_on_host = false;
  if (block->kind != Block::Kind::kPinnedHost) block->context->device->allocated_bytes -= block->bytes;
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
