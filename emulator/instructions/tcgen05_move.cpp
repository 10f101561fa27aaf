// tcgen05.ld and st. The data moves at once, and the access lasts until the warp waits for it.
#include "instructions/tcgen05.h"

namespace emulator {
namespace {

constexpr uint32_t kQuarterLanes = kTensorLanes / kWarpsPerWarpgroup, kMostRegisters = 128;

// Where a thread's register lies, from the instruction's address.
struct Place {
  uint32_t lane, column;
};

struct Shape {
  std::string_view name;
  uint32_t lanes, columns, registers;  // of `.x1`
  Place (*place)(uint32_t thread, uint32_t index);
};

// The manual has these as pictures only. CuTe's copy traits give the same layouts as strides.
constexpr Shape kShapes[] = {
    {"32x32b", 32, 1, 1, [](uint32_t thread, uint32_t index) { return Place{thread, index}; }},
    {"16x32bx2", 16, 1, 1, [](uint32_t thread, uint32_t index) { return Place{thread % 16, index}; }},
    {"16x64b", 16, 2, 1,
     [](uint32_t thread, uint32_t index) {
       return Place{thread / 4 + thread % 2 * 8, index * 2 + thread / 2 % 2};
     }},
    {"16x128b", 16, 4, 2,
     [](uint32_t thread, uint32_t index) {
       return Place{thread / 4 + index % 2 * 8, index / 2 * 4 + thread % 4};
     }},
    {"16x256b", 16, 8, 4,
     [](uint32_t thread, uint32_t index) {
       return Place{thread / 4 + index / 2 % 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2};
     }},
};

struct Move {
  bool stores, packs;  // `packs`: a register is the low halves of two columns
  uint32_t lanes, columns;
  uint32_t split = 0;  // .16x32bx2: how many columns further on the upper 16 threads are
  Address address = {};
  std::vector<Slot> registers = {};
  std::vector<std::array<uint32_t, kWarpSize>> offsets = {};  // of each register's cells
  std::string mode = {};
};

// A warp reaches only the quarter of the lanes that its place in a warpgroup gives it.
uint32_t* locate_cells(Warp& warp, const Move& move) {
  const TensorAddress address = tensor_address(warp, move.address, kAllLanes);
  const uint32_t quarter = warp.index % kWarpsPerWarpgroup * kQuarterLanes;
  if (address.lane < quarter || address.lane + move.lanes > quarter + kQuarterLanes) {
    fail(Fault::Kind::kIllegalAddress, "this warp may reach lanes ", quarter, " to ",
         quarter + kQuarterLanes - 1, " of tensor memory, not ", address.lane, " to ",
         address.lane + move.lanes - 1);
  }
  if (address.lane % kStripLanes != 0) {
    fail(Fault::Kind::kMisalignedAddress, "lane ", address.lane, " of tensor memory is not a multiple of 16");
  }
  TensorMemory& memory = warp.block.tensor_memory;
  const Cells cells{(move.lanes == kStripLanes ? 0b01u : 0b11u) << address.lane / kStripLanes,
                    memory.columns(address.column, move.columns) |
                        memory.columns(address.column + move.split, move.columns)};
  const auto kind = move.stores ? TensorAccess::Kind::kStore : TensorAccess::Kind::kLoad;
  access_cells(warp, memory, new_tensor_access(warp, kind, move.stores), cells);
  return memory.column(address.column) + address.lane;
}

void perform(Warp& warp, LaneMask lanes, const Move& move) {
  if (lanes != kAllLanes) fail(Fault::Kind::kIllegalInstruction, "it needs all 32 threads of the warp");
  uint32_t* const cells = locate_cells(warp, move);
  Counters& counters = warp.grid.counters;
  counters.modes.insert(move.mode);
  counters.tensor_memory_loads += !move.stores;
  counters.tensor_memory_loads_during_mma += !move.stores && warp.block.tensor_memory.mmas_in_flight != 0;

  for (size_t index = 0; index < move.registers.size(); ++index) {
    Register& values = warp[move.registers[index]];
    for (int thread = 0; thread < kWarpSize; ++thread) {
      uint32_t* const cell = cells + move.offsets[index][thread];
      if (!move.stores) {
        values[thread] = move.packs ? cell[kTensorLanes] << 16 | (*cell & 0xffff) : *cell;
      } else if (move.packs) {
        cell[0] = values[thread] & 0xffff;
        cell[kTensorLanes] = values[thread] >> 16 & 0xffff;
      } else {
        *cell = values[thread];
      }
    }
  }
}

}  // namespace

void decode_tensor_move(Decoder& decoder, bool stores) {
  decoder.expect_sync_aligned();
  decoder.type({"b32"});
  const std::string_view name = decoder.expect_any({"32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b"});
  const Shape& shape = *std::ranges::find(kShapes, name, &Shape::name);
  const uint32_t repeats = std::stoi(
      std::string(decoder.expect_any({"x1", "x2", "x4", "x8", "x16", "x32", "x64", "x128"}).substr(1)));
  const uint32_t count = repeats * shape.registers;
  if (count > kMostRegisters) decoder.reject("it would move more than ", kMostRegisters, " registers");
  const bool packs = decoder.accept(stores ? "unpack::16b" : "pack::16b");
  const uint32_t spread = packs ? 2 : 1;

  Move move{stores, packs, shape.lanes, repeats * shape.columns * spread};
  if (!stores) move.registers = decoder.destinations(kB32, count);
  move.address = decoder.address(Space::kGeneric);
  if (name == "16x32bx2") move.split = decoder.immediate(0, kTensorColumns - 1);
  if (stores) move.registers = decoder.sources(kB32, count);
  move.mode = concat(stores ? "tcgen05.st " : "tcgen05.ld ", name, packs ? " packed" : "");

  move.offsets.resize(count);
  for (uint32_t index = 0; index < count; ++index) {
    for (uint32_t thread = 0; thread < kWarpSize; ++thread) {
      const auto [lane, column] = shape.place(thread, index);
      move.offsets[index][thread] =
          (column * spread + thread / kStripLanes * move.split) * kTensorLanes + lane;
    }
  }
  decoder.emit([move](Warp& warp, LaneMask lanes) { perform(warp, lanes, move); });
}

}  // namespace emulator
