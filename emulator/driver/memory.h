#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "core/global_memory.h"

namespace emulator::driver {

struct Context;
class Pool;

// One allocation. The host learns of a stream-ordered allocation or free before the device does, so each has
// its own view of whether the block exists.
struct Block {
  enum class Kind { kDevice, kStreamOrdered, kGraph, kPinnedHost };

  Kind kind;
  Context* context;
  Pool* pool;  // of a kStreamOrdered block that no graph allocated
  uint64_t base, bytes, id;
  bool live_on_host = true;
  bool live_on_device = false;
  bool mapped = false;

  bool holds(uint64_t address, uint64_t length) const {
    return address >= base && length <= bytes && address - base <= bytes - length;
  }
  void map();
  void free_on_host();
};
using BlockPtr = std::shared_ptr<Block>;

// The one address space that all devices and the host share.
class Memory {
 public:
  BlockPtr allocate(Block::Kind kind, Context& context, uint64_t bytes, Pool* pool = nullptr);
  BlockPtr find(uint64_t address) const;

  // A graph's block keeps its addresses, for the next launch.
  void free(const BlockPtr& block);

  // Stream-ordered allocations belong to the device, and outlive the context.
  void release_all(const Context& context);

 private:
  std::map<uint64_t, BlockPtr> blocks_;
  uint64_t allocations_ = 0;
};

// Keeps a block's addresses for as long as a graph may allocate it again.
struct GraphAllocation {
  BlockPtr block;
  bool freed_in_graph = false;

  ~GraphAllocation();
};

// What a context's kernels can reach: its own memory, and pinned host memory.
class ContextMemory : public GlobalMemory {
 public:
  explicit ContextMemory(const Context& context) : context_(context) {}
  std::optional<Allocation> find(uint64_t address) override;

 private:
  const Context& context_;
};

}  // namespace emulator::driver
