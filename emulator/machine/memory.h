#pragma once

#include <array>
#include <cstring>

#include "machine/cluster.h"
#include "ptx/decoder.h"

namespace emulator {

// Generic addresses: a global one is the host's own, and the other spaces have windows above all of those.
constexpr int kWindowShift = 56;
constexpr uint64_t window_of(Space space) {
  if (space == Space::kGlobal || space == Space::kGeneric) return 0;
  return uint64_t(space == Space::kSharedCluster ? Space::kShared : space) << kWindowShift;
}

// One lane's address, with generic addressing resolved.
struct Location {
  Space space;
  uint64_t address;
};

struct SharedLocation {
  Block* block;
  uint32_t offset;
};

Location locate_generic(uint64_t address);
Location locate(Warp& warp, const Address& address, int lane);
// The same offset in the shared memory of another block of the cluster.
Location in_block_of_rank(Location location, uint32_t rank);
// Throws unless the location is an aligned one in the shared memory that its state space may reach.
SharedLocation locate_shared(Warp& warp, Location location, uint32_t bytes, uint32_t alignment);
// The barrier must be initialised, and visibly so.
Mbarrier& locate_mbarrier(Warp& warp, Location location, bool by_async_proxy = false);
void require_aligned(uint64_t address, uint64_t alignment, const char* what);

// Starts an asynchronous write into a block of the cluster, which ends by telling `barrier` its size. The
// `padding_bytes` between its rows take room, and are not counted. `in_pair`: the barrier may be in the
// other block of the destination's pair.
void start_delivery(Warp& warp, int lane, Access::Engine engine, SharedLocation place, uint32_t bytes,
                    Mbarrier& barrier, std::function<void(uint8_t*)> write, uint32_t padding_bytes = 0,
                    bool in_pair = false);

// Global memory: checked against the allocations and the previous kernel, and counted.
const uint8_t* read_global(Warp& warp, uint64_t address, uint64_t bytes);
uint8_t* prepare_global_write(Warp& warp, uint64_t address, uint64_t bytes);
// A prefetch hands the kernel no data, so it need not wait for the previous kernel.
void count_prefetch(Warp& warp, uint64_t bytes);
// Throws if another block wrote there. `source` holds what is about to be stored.
void claim_global(Block& block, uint8_t* destination, const uint8_t* source, uint64_t bytes);
// Any state space, outside the race checks: for tensor maps.
const uint8_t* read_constant(Warp& warp, Location location, uint32_t bytes);

constexpr uint32_t kMaxLaneBytes = 32;
using LanePointers = std::array<uint8_t*, kWarpSize>;
using LaneBytes = std::array<std::array<uint8_t, kMaxLaneBytes>, kWarpSize>;

// One lane's bytes. The sizes are spelt out, as a copy of an unknown size is a call.
inline void copy_lane(void* to, const void* from, uint32_t bytes) {
  switch (bytes) {
    case 2: std::memcpy(to, from, 2); break;
    case 4: std::memcpy(to, from, 4); break;
    case 8: std::memcpy(to, from, 8); break;
    case 16: std::memcpy(to, from, 16); break;
    default: std::memcpy(to, from, bytes);
  }
}

// A warp's access of `bytes` in each lane.
struct Request {
  Address address;
  uint32_t bytes = 0;
  bool reads = false, writes = false;
  bool strong = false;  // atomic or volatile
};

// Checks and counts the request, and says where each lane's bytes are. A plain store passes its `data`.
LanePointers access_memory(Warp& warp, LaneMask lanes, const Request& request,
                           const LaneBytes* data = nullptr);

// The passes over shared memory's 32 banks, beyond the fewest possible.
uint32_t count_bank_conflicts(const std::array<uint32_t, kWarpSize>& offsets, LaneMask lanes, uint32_t bytes);

}  // namespace emulator
