// cp.async.bulk: the Tensor Memory Accelerator.
#include <algorithm>
#include <cstring>

#include "instructions/tcgen05.h"
#include "machine/swizzle.h"
#include "machine/tensor_box.h"

namespace emulator {
namespace {

constexpr uint32_t kMapAlignment = 64, kTileAlignment = 128, kSwizzleRows = 8;

// The global side of a copy: a tensor map and coordinates, or an address and a size.
struct GlobalOperand {
  Address address;
  std::vector<Slot> coordinates;
  Slot bytes = 0;
  MapMode mode = MapMode::kTiled;
  std::vector<Slot> offsets = {};
};

struct Plan {
  Box box;
  uint32_t shared_alignment;
};

size_t decode_rank(Decoder& decoder) {
  if (!decoder.accept("tensor")) return 0;
  return decoder.expect_any({"1d", "2d", "3d", "4d", "5d"})[0] - '0';
}

const char* mode_name(MapMode mode) {
  constexpr const char* kNames[] = {"tiled", "im2col", "im2col::w", "im2col::w::128"};
  return kNames[static_cast<int>(mode)];
}

// Of a load or a prefetch, after its barrier or its coordinates.
void decode_im2col(Decoder& decoder, GlobalOperand& global, Space destination) {
  const size_t rank = global.coordinates.size();
  if (rank < 3) return;
  for (const MapMode mode : {MapMode::kIm2col, MapMode::kWide, MapMode::kWide128}) {
    if (!decoder.accept(mode_name(mode))) continue;
    if (mode != MapMode::kIm2col) decoder.require_sm(100);
    const bool needs_tcgen05 =
        mode == MapMode::kWide128 || (mode == MapMode::kWide && destination != Space::kShared);
    if (needs_tcgen05 && (decoder.target().sm >= 120 || !decoder.target().suffix)) {
      decoder.reject(decoder.target().name(), " does not have this mode");
    }
    global.mode = mode;
    global.offsets = decoder.sources(kB16, mode == MapMode::kIm2col ? rank - 2 : 2);
    return;
  }
}

GlobalOperand decode_global(Decoder& decoder, size_t rank) {
  if (rank == 0) return {decoder.address(Space::kGlobal), {}};
  decoder.accept("tile");
  const auto [map, coordinates] = decoder.tensor_address(rank);
  return {map, coordinates};
}

TensorMap read_map(Warp& warp, Location location, size_t rank, MapMode mode) {
  require_aligned(location.address, kMapAlignment, "the tensor map at");
  TensorMap map;
  std::memcpy(&map, read_constant(warp, location, sizeof map), sizeof map);
  if (map.magic != TensorMap::kMagic) {
    fail(Fault::Kind::kIllegalInstruction, "the operand is not an encoded tensor map");
  }
  if (map.rank != rank) {
    fail(Fault::Kind::kIllegalInstruction, "the tensor map has rank ", int{map.rank}, ", not ", rank);
  }
  if (map.mode != mode) {
    fail(Fault::Kind::kIllegalInstruction, "the tensor map is ", mode_name(map.mode), ", not ",
         mode_name(mode));
  }
  return map;
}

// What a map adds to its layout counts as a mode of its own: each can be misread whatever the others are.
void note_modes(std::set<std::string>& modes, const TensorMap& map, const std::string& prefix,
                const std::string& suffix) {
  const std::string mode = mode_name(map.mode);
  std::string layout =
      std::to_string(map.element_bytes) + "-byte " + swizzle_name(map.swizzle_bytes, map.atom_bytes);
  if (map.interleave_bytes) layout = "interleave" + std::to_string(map.interleave_bytes);
  modes.insert(prefix + mode + (map.is_wide() ? "" : " " + layout) + suffix);

  if (map.mode == MapMode::kIm2col) modes.insert("tma im2col rank " + std::to_string(map.rank));
  if (map.type == ElementType::kTf32) modes.insert("tma tf32 rounding");
  if (map.nan_fill) modes.insert("tma nan fill");
  if (!map.interleave_bytes && map.box[0] * map.element_bytes < map.swizzle_bytes)
    modes.insert("tma narrow rows");
  if (std::ranges::max(map.element_strides) > 1) {
    modes.insert(map.mode == MapMode::kTiled ? "tma element strides" : "tma traversal strides");
  }
}

Plan plan_copy(Warp& warp, int lane, const GlobalOperand& global, Direction direction,
               bool multicasts = false) {
  const Location location = locate(warp, global.address, lane);
  const bool has_layout = direction != Direction::kPrefetch;
  const std::string prefix = direction == Direction::kStore ? "tma store " : "tma load ";
  const std::string suffix = multicasts ? " multicast" : "";
  if (global.coordinates.empty()) {
    if (has_layout) warp.grid.counters.modes.insert(prefix + "linear" + suffix);
    return {Box::linear(warp, location.address, warp[global.bytes][lane], direction), kChunkBytes};
  }
  const TensorMap map = read_map(warp, location, global.coordinates.size(), global.mode);
  if (has_layout) note_modes(warp.grid.counters.modes, map, prefix, suffix);
  Box::Coordinates corner{};
  Box::Offsets offsets{};
  for (int axis = 0; axis < map.rank; ++axis)
    corner[axis] = static_cast<int32_t>(warp[global.coordinates[axis]][lane]);
  for (size_t axis = 0; axis < global.offsets.size(); ++axis)
    offsets[axis] = warp[global.offsets[axis]][lane];
  // Off its repeat, a swizzle starts in the middle of its pattern: legal, and hardly ever meant.
  const uint32_t repeat = warp.grid.strict() ? kSwizzleRows * map.swizzle_bytes : 0;
  return {map.mode == MapMode::kTiled ? Box::tiled(warp, map, corner, direction)
                                      : Box::im2col(warp, map, corner, offsets, direction),
          std::max(kTileAlignment, repeat)};
}

void decode_load(Decoder& decoder, size_t rank, Space space) {
  decoder.expect("mbarrier::complete_tx::bytes");
  const bool multicasts = space == Space::kSharedCluster && decoder.accept("multicast::cluster");
  if (space == Space::kSharedCluster && decoder.target().sm / 10 == 12) {
    decoder.reject("on ", decoder.target().name(), " a TMA load must go to .shared::cta");
  }
  const std::string_view group = rank == 0 ? "" : decoder.accept_any({"cta_group::1", "cta_group::2"});
  if (!group.empty()) require_tcgen05(decoder);
  const bool in_pair = group == "cta_group::2";
  const Address to = decoder.address(space);
  GlobalOperand global = decode_global(decoder, rank);
  if (rank == 0) global.bytes = decoder.source(kB32);
  const Address signal = decoder.address(in_pair ? Space::kSharedCluster : space);
  decode_im2col(decoder, global, space);
  const Slot receivers = multicasts ? decoder.source(kB16) : decoder.constant(0);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      Plan plan = plan_copy(warp, lane, global, Direction::kLoad, multicasts);
      const auto box = std::make_shared<const Box>(std::move(plan.box));
      const SharedLocation place =
          locate_shared(warp, locate(warp, to, lane), box->span(), plan.shared_alignment);
      const Location barrier = locate(warp, signal, lane);
      const auto deliver = [&](SharedLocation target, Location signalled) {
        start_delivery(
            warp, lane, Access::Engine::kTma, target, box->bytes(), locate_mbarrier(warp, signalled, true),
            [=](uint8_t*) { box->load(*target.block, target.offset); }, box->span() - box->bytes(), in_pair);
      };
      if (in_pair) warp.grid.counters.modes.insert(multicasts ? "tma load pair multicast" : "tma load pair");
      if (!multicasts) deliver(place, barrier);
      // Each receiver gets the data and the signal at the same offsets in its own shared memory. In a
      // pair, the signal goes to the block that is even or odd as the barrier's own is.
      for (const uint32_t receiver : Lanes{static_cast<uint16_t>(warp[receivers][lane])}) {
        const uint32_t signalled = in_pair ? (receiver & ~1) | (barrier.address >> kRankShift & 1) : receiver;
        deliver({&warp.block.cluster.block_of_rank(receiver), place.offset},
                in_block_of_rank(barrier, signalled));
      }
    }
  });
}

// From this block's shared memory to a peer's. Only the peer's barrier tells when the source has been read.
void decode_peer_copy(Decoder& decoder) {
  decoder.expect("mbarrier::complete_tx::bytes");
  const Address to = decoder.address(Space::kSharedCluster), from = decoder.address(Space::kShared);
  const Slot size = decoder.source(kB32);
  const Address signal = decoder.address(Space::kSharedCluster);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      const uint32_t bytes = warp[size][lane];
      require_aligned(bytes, kChunkBytes, "size");
      const SharedLocation source = locate_shared(warp, locate(warp, from, lane), bytes, kChunkBytes);
      const SharedLocation target = locate_shared(warp, locate(warp, to, lane), bytes, kChunkBytes);
      Mbarrier& barrier = locate_mbarrier(warp, locate(warp, signal, lane), true);
      const std::shared_ptr<Access> read = warp.new_access(Access::Engine::kTma, false, 1u << lane);
      if (read) {
        warp.block.record(warp, read, warp.grid.footprint_of(source.offset, bytes));
        warp.block.must_outlive(warp, read);
      }
      start_delivery(warp, lane, Access::Engine::kTma, target, bytes, barrier,
                     [=, &barrier](uint8_t* destination) {
                       std::memmove(destination, source.block->shared_base() + source.offset, bytes);
                       if (read) read->signalled = barrier.end_of_phase();
                     });
    }
  });
}

void decode_store(Decoder& decoder, size_t rank) {
  decoder.expect("shared::cta");
  decoder.expect("bulk_group");
  GlobalOperand global = decode_global(decoder, rank);
  const Address from = decoder.address(Space::kShared);
  if (rank == 0) global.bytes = decoder.source(kB32);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      const Plan plan = plan_copy(warp, lane, global, Direction::kStore);
      const uint32_t offset =
          locate_shared(warp, locate(warp, from, lane), plan.box.span(), plan.shared_alignment).offset;
      const std::shared_ptr<Access> access = warp.new_access(Access::Engine::kTma, false, 1u << lane);
      if (access) warp.block.record(warp, access, warp.grid.footprint_of(offset, plan.box.span()));
      const auto perform = [&warp, &instruction = warp.instruction(), box = plan.box, offset](LaneMask) {
        try {
          box.store(warp.block, offset);
        } catch (const Fault& fault) {
          warp.blame(fault, instruction);
        }
      };
      warp.bulk_stores.issue(1u << lane, perform, access, warp.grid.completes_at_issue());
    }
  });
}

// Its box is checked and counted as a load's is, and goes nowhere.
void decode_prefetch(Decoder& decoder, size_t rank) {
  decoder.expect("L2");
  decoder.expect("global");
  GlobalOperand global = decode_global(decoder, rank);
  decode_im2col(decoder, global, Space::kGlobal);
  if (rank == 0) global.bytes = decoder.source(kB32);
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) plan_copy(warp, lane, global, Direction::kPrefetch);
  });
}

void decode_wait(Decoder& decoder) {
  decoder.accept("read");  // a store here writes global memory when it reads shared memory
  const uint32_t groups_left = decoder.immediate(0, INT32_MAX);
  decoder.emit([=](Warp& warp, LaneMask lanes) { warp.bulk_stores.wait(lanes, groups_left, warp.clock); });
}

void decode_bulk(Decoder& decoder) {
  decoder.require_sm(90);
  decoder.expect("async");
  decoder.expect("bulk");
  if (decoder.accept("wait_group")) return decode_wait(decoder);
  if (decoder.accept("commit_group")) {
    return decoder.emit([](Warp& warp, LaneMask lanes) { warp.bulk_stores.commit(lanes); });
  }
  const size_t rank = decode_rank(decoder);
  const bool has_policy = decoder.accept("L2::cache_hint");
  if (decoder.accept("prefetch")) {
    decode_prefetch(decoder, rank);
  } else if (const Space destination = decoder.space(); destination == Space::kGlobal) {
    decode_store(decoder, rank);
  } else if ((destination == Space::kShared || destination == Space::kSharedCluster) &&
             decoder.accept("global")) {
    decode_load(decoder, rank, destination);
  } else if (destination == Space::kSharedCluster && rank == 0 && decoder.accept("shared::cta")) {
    decode_peer_copy(decoder);
  } else {
    decoder.reject("there is no bulk copy between those state spaces");
  }
  if (has_policy) decoder.source(kB64);
}

}  // namespace

Forms bulk_copy_forms() {
  return {{"cp", {decode_bulk, [](const Decoder& decoder) { return decoder.has("bulk"); }}}};
}

}  // namespace emulator
