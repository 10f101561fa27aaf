#include "machine/memory.h"

#include <cstring>

#include "ptx/message.h"

namespace emulator {
namespace {

constexpr uint32_t kBanks = 32, kBankBytes = 4;

bool is_shared(Space space) { return space == Space::kShared || space == Space::kSharedCluster; }

uint8_t* global_bytes(Warp& warp, uint64_t address, uint64_t bytes) {
  if (warp.grid.launch.programmatic && warp.grid.checked() && !warp.clock.covers({kPreviousKernel, 1})) {
    fail(Fault::Kind::kSynchronisation,
         "missing griddepcontrol.wait: global memory is touched while the previous kernel may still run");
  }
  return warp.grid.global_bytes(address, bytes);
}

// Another block's write to these bytes, unless something may have ordered it: global memory has no clocks,
// so any atomic, strong load or shared cluster barrier is given the benefit of the doubt.
std::optional<Dim3> unordered_writer(const Block& block, uint64_t address, uint64_t bytes) {
  const Grid& grid = block.grid;
  const std::optional<uint64_t> rival = grid.writers.rival(address, bytes, block.linear_index);
  if (!rival || block.synchronises_globally) return std::nullopt;
  const bool is_peer = std::ranges::count(block.cluster.blocks, *rival, &Block::linear_index) != 0;
  if (is_peer && block.cluster.has_released_memory()) return std::nullopt;
  return unravel(*rival, grid.launch.grid);
}

uint8_t* private_bytes(Warp& warp, Location location, uint32_t bytes, int lane) {
  const bool is_local = location.space == Space::kLocal;
  const uint64_t size = is_local ? warp.grid.program.local_bytes : warp.grid.launch.parameters.size();
  if (location.address > size || bytes > size - location.address) {
    fail(Fault::Kind::kIllegalAddress, bytes, " bytes at offset ", location.address, " lie outside the ",
         size, is_local ? " bytes of local memory" : " bytes of parameters");
  }
  if (is_local) return warp.local_memory.data() + lane * size + location.address;
  return const_cast<uint8_t*>(warp.grid.launch.parameters.data()) + location.address;
}

// The lanes of one request that fall in shared memory.
struct SharedLanes {
  LaneMask lanes = 0;
  std::array<Block*, kWarpSize> blocks;
  std::array<uint32_t, kWarpSize> offsets = {};
  bool same_value = false;  // a store changes no byte, which matters only to lenient checks
};

void record_shared(Warp& warp, const Request& request, const SharedLanes& shared) {
  const std::shared_ptr<Access> access =
      warp.new_access(Access::Engine::kThread, request.writes, shared.lanes);
  if (access) {
    access->strong = request.strong;
    access->lane_bytes = request.bytes;
    access->offsets = shared.offsets;
  }
  warp.clock.note_access(shared.lanes);
  for (LaneMask remaining = shared.lanes; remaining != 0;) {
    Block& block = *shared.blocks[*Lanes{remaining}];
    LaneMask lanes = 0;
    for (const int lane : Lanes{remaining}) lanes |= LaneMask{shared.blocks[lane] == &block} << lane;
    remaining &= ~lanes;
    warp.grid.counters.bank_conflicts += count_bank_conflicts(shared.offsets, lanes, request.bytes);
    if (!access) continue;

    Footprint& footprint = warp.grid.empty_footprint();
    for (const int lane : Lanes{lanes}) footprint.add(shared.offsets[lane], request.bytes);
    block.record(warp, access, footprint, shared.same_value);
  }
}

}  // namespace

void require_aligned(uint64_t address, uint64_t alignment, const char* what) {
  if ((address & (alignment - 1)) != 0) {
    fail(Fault::Kind::kMisalignedAddress, what, " ", Hex{address}, " is not aligned to ", alignment,
         " bytes");
  }
}

Location locate_generic(uint64_t address) {
  for (const Space space : {Space::kSharedCluster, Space::kLocal, Space::kParam}) {
    if (address - window_of(space) <= UINT32_MAX) return {space, address - window_of(space)};
  }
  return {Space::kGlobal, address};
}

Location locate(Warp& warp, const Address& address, int lane) {
  const uint64_t value = (warp[address.base][lane] & address.base_mask) + address.offset;
  if (address.space == Space::kGeneric) return locate_generic(value);
  return {address.space, address.space == Space::kGlobal ? value : static_cast<uint32_t>(value)};
}

Location in_block_of_rank(Location location, uint32_t rank) {
  if (!is_shared(location.space)) return location;  // for locate_shared to refuse
  return {Space::kSharedCluster, rank << kRankShift | (location.address & kOffsetMask)};
}

SharedLocation locate_shared(Warp& warp, Location location, uint32_t bytes, uint32_t alignment) {
  if (!is_shared(location.space)) {
    fail(Fault::Kind::kIllegalAddress, "address ", Hex{location.address}, " is not in shared memory");
  }
  const uint32_t rank = location.address >> kRankShift, offset = location.address & kOffsetMask;
  if (rank != warp.block.rank && location.space == Space::kShared) {
    fail(Fault::Kind::kIllegalAddress, "shared address ", Hex{location.address},
         " is not in this block, of rank ", warp.block.rank);
  }
  Block& block = rank == warp.block.rank ? warp.block : warp.block.cluster.block_of_rank(rank);
  require_aligned(offset, alignment, "shared address");
  block.shared_bytes(offset, bytes);
  return {&block, offset};
}

Mbarrier& locate_mbarrier(Warp& warp, Location location, bool by_async_proxy) {
  const auto [block, offset] = locate_shared(warp, location, sizeof(uint64_t), sizeof(uint64_t));
  Mbarrier& barrier = block->mbarrier(offset);
  barrier.check_usable(warp, by_async_proxy);
  return barrier;
}

void start_delivery(Warp& warp, int lane, Access::Engine engine, SharedLocation place, uint32_t bytes,
                    Mbarrier& barrier, std::function<void(uint8_t*)> write, uint32_t padding_bytes,
                    bool in_pair) {
  if ((barrier.block.rank | in_pair) != (place.block->rank | in_pair)) {
    fail(Fault::Kind::kIllegalInstruction, "the mbarrier must be in the same ",
         in_pair ? "pair of blocks" : "block", " as the destination");
  }
  const std::shared_ptr<Access> access = warp.new_access(engine, true, 1u << lane);
  if (access) place.block->record(warp, access, warp.grid.footprint_of(place.offset, bytes + padding_bytes));
  if (access && &barrier.block != place.block) {
    barrier.block.receive(warp, access);
    place.block->must_outlive(warp, access);
  }
  warp.block.cluster.start_transfer(warp, barrier, [=, &barrier] {
    write(place.block->shared_base() + place.offset);
    if (access) access->signalled = barrier.end_of_phase();
    barrier.complete_bytes(bytes);
  });
}

const uint8_t* read_global(Warp& warp, uint64_t address, uint64_t bytes) {
  warp.block.counters.global_bytes_read += bytes;
  if (const std::optional<Dim3> writer = unordered_writer(warp.block, address, bytes)) {
    fail(Fault::Kind::kSynchronisation, "race in global memory: block ", spell(*writer),
         " wrote what this reads at ", Hex{address});
  }
  return global_bytes(warp, address, bytes);
}

uint8_t* prepare_global_write(Warp& warp, uint64_t address, uint64_t bytes) {
  warp.grid.counters.global_bytes_written += bytes;
  return global_bytes(warp, address, bytes);
}

void count_prefetch(Warp& warp, uint64_t bytes) {
  if (!warp.clock.covers({kPreviousKernel, 1})) warp.block.counters.bytes_prefetched_before_wait += bytes;
}

void claim_global(Block& block, uint8_t* destination, const uint8_t* source, uint64_t bytes) {
  Grid& grid = block.grid;
  if (!grid.checked() || volume(grid.launch.grid) == 1) return;
  const uint64_t address = reinterpret_cast<uint64_t>(destination);
  const std::optional<Dim3> rival = unordered_writer(block, address, bytes);
  grid.writers.claim(address, bytes, block.linear_index);
  if (!rival) return;
  if (!grid.strict() && std::memcmp(destination, source, bytes) == 0) return;
  fail(Fault::Kind::kSynchronisation, "two blocks write the same global bytes: block ", spell(*rival),
       " also wrote within the ", bytes, " bytes at ", Hex{address});
}

const uint8_t* read_constant(Warp& warp, Location location, uint32_t bytes) {
  if (location.space == Space::kParam) return private_bytes(warp, location, bytes, 0);
  if (location.space == Space::kGlobal) return global_bytes(warp, location.address, bytes);
  fail(Fault::Kind::kIllegalAddress,
       "a tensor map must be in global memory or a __grid_constant__ parameter");
}

LanePointers access_memory(Warp& warp, LaneMask lanes, const Request& request, const LaneBytes* data) {
  LanePointers pointers;
  SharedLanes shared;
  shared.same_value = data && !warp.grid.strict();
  const uint32_t bytes = request.bytes;
  // Every lane nearly always reads the same parameter.
  if (request.address.space == Space::kParam && !request.writes &&
      lanes == warp.lanes_like(request.address.base, 0)) {
    const Location location = locate(warp, request.address, 0);
    require_aligned(location.address, bytes, "address");
    pointers.fill(private_bytes(warp, location, bytes, 0));
    return pointers;
  }
  for (const int lane : Lanes{lanes}) {
    const Location location = locate(warp, request.address, lane);
    if (is_shared(location.space)) {
      const auto [block, offset] = locate_shared(warp, location, bytes, bytes);
      pointers[lane] = block->shared_base() + offset;
      shared.lanes |= 1u << lane;
      shared.blocks[lane] = block;
      shared.offsets[lane] = offset;
      shared.same_value = shared.same_value && std::memcmp(pointers[lane], &(*data)[lane], bytes) == 0;
      continue;
    }
    require_aligned(location.address, bytes, "address");
    if (location.space == Space::kGlobal) {
      pointers[lane] = reinterpret_cast<uint8_t*>(location.address);
      warp.block.synchronises_globally |= request.reads && request.strong;
      if (request.reads) read_global(warp, location.address, bytes);
      if (request.writes) prepare_global_write(warp, location.address, bytes);
      if (request.writes && !request.strong) {
        claim_global(warp.block, pointers[lane], (*data)[lane].data(), bytes);
      }

    } else if (location.space == Space::kParam && request.writes) {
      fail(Fault::Kind::kIllegalAddress, "a kernel's parameters cannot be written");
    } else {
      pointers[lane] = private_bytes(warp, location, bytes, lane);
    }
  }
  if (shared.lanes != 0) record_shared(warp, request, shared);
  return pointers;
}

// A pass serves 128 bytes: the whole warp, or 16 lanes of 8 bytes, or 8 lanes of 16. Lanes that want the
// same word share it, and an aligned access conflicts in all its banks or in none.
uint32_t count_bank_conflicts(const std::array<uint32_t, kWarpSize>& offsets, LaneMask lanes,
                              uint32_t bytes) {
  const uint32_t unit = std::max(bytes, kBankBytes), units_per_pass = kBanks * kBankBytes / unit;
  const int shift = std::countr_zero(unit);
  uint32_t conflicts = 0;
  for (uint32_t first = 0; first < kWarpSize; first += units_per_pass) {
    std::array<LaneMask, kBanks> claimants{};
    int passes = 1;
    for (const int lane : Lanes{lanes & kAllLanes >> (kWarpSize - units_per_pass) << first}) {
      LaneMask& rivals = claimants[offsets[lane] >> shift & (units_per_pass - 1)];
      bool is_new = true;
      for (const int rival : Lanes{rivals}) is_new &= offsets[rival] >> shift != offsets[lane] >> shift;
      if (is_new && rivals != 0) passes = std::max(passes, std::popcount(rivals) + 1);
      rivals |= LaneMask{is_new} << lane;
    }
    conflicts += passes - 1;
  }
  return conflicts;
}

}  // namespace emulator
