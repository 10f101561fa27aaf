#pragma once

#include <map>
#include <vector>

#include "check/tensor_shadow.h"

namespace emulator {

class Warp;

struct TensorAddress {
  uint32_t lane, column;

  explicit TensorAddress(uint32_t address) : lane(address >> 16), column(address & 0xffff) {}
};

// A block's 512 columns of 128 lanes of 32 bits, and who has allocated them.
class TensorMemory {
 public:
  TensorMemory(uint32_t rank, Checks checks) : shadow(rank, checks), rank_(rank) {}

  // Every tcgen05 instruction of a kernel must name the same `.cta_group`.
  void use_group_of(uint32_t blocks);

  // The first column, or nothing while there is no room.
  std::optional<uint32_t> allocate(uint32_t count);
  void free(uint32_t address, uint32_t count);
  void relinquish() { may_allocate_ = false; }
  void check_at_exit() const;

  // Throws unless they are all allocated.
  Cells::Columns columns(uint32_t first, uint32_t count) const;
  uint32_t* column(uint32_t index) { return &cells_[index * kTensorLanes]; }

  TensorShadow shadow;
  uint32_t mmas_in_flight = 0;
  Warp* last_issuer = nullptr;  // of an MMA

  // An allocation or a deallocation for a pair of blocks, from a warp's arrival until it moves on.
  struct Request {
    Warp* warp;
    bool allocates;
    uint32_t address, count;
    bool is_served = false;
  };
  std::optional<Request> request;

 private:
  uint32_t rank_, group_ = 0;
  std::vector<uint32_t> cells_;
  std::map<uint32_t, uint32_t> allocations_;  // the number of columns, by the first
  Cells::Columns allocated_;
  uint32_t last_count_ = kTensorColumns;
  bool may_allocate_ = true;
};

// Null when nothing is checked.
std::shared_ptr<TensorAccess> new_tensor_access(Warp& warp, TensorAccess::Kind kind, bool writes);
// Checks and records an asynchronous access, which may be null.
void access_cells(Warp& warp, TensorMemory& memory, const std::shared_ptr<TensorAccess>& access,
                  const Cells& cells);

}  // namespace emulator
