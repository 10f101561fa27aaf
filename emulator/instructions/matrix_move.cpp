// ldmatrix and stmatrix: 8x8 matrices of 16-bit elements. Lane 8m + r gives the address of row r of
// matrix m, and lane l holds elements 2 * (l % 4) and the next of row l / 4.
#include <cstring>

#include "instructions/families.h"
#include "machine/memory.h"

namespace emulator {
namespace {

constexpr int kSide = 8;
constexpr uint32_t kRowBytes = kSide * sizeof(uint16_t);

struct Element {
  int row, column;
};

Element element_held(int lane, int half, bool transposed) {
  const int row = lane / 4, column = lane % 4 * 2 + half;
  return transposed ? Element{column, row} : Element{row, column};
}

struct Shape {
  int matrices;
  bool transposed;
  Space space;
  std::string mode;

  LaneMask addressing_lanes() const { return kAllLanes >> (kWarpSize - kSide * matrices); }
};

Shape decode_shape(Decoder& decoder) {
  decoder.expect_sync_aligned();
  decoder.expect("m8n8");
  decoder.type({"b16"});
  const std::string_view count = decoder.expect_any({"x1", "x2", "x4"});
  const bool transposed = decoder.accept("trans");
  const Space space =
      decoder.accept_any({"shared", "shared::cta"}).empty() ? Space::kGeneric : Space::kShared;
  return {count[1] - '0', transposed, space,
          concat(decoder.mnemonic(), " m8n8 b16 ", count, transposed ? " transposed" : "")};
}

void decode_ldmatrix(Decoder& decoder) {
  decoder.require_sm(75);
  const Shape shape = decode_shape(decoder);
  const std::vector<Slot> registers = decoder.destinations(kB32, shape.matrices);
  const Request request{decoder.address(shape.space), kRowBytes, true, false};

  decoder.emit([=](Warp& warp, LaneMask) {
    warp.grid.counters.modes.insert(shape.mode);
    const LanePointers rows = access_memory(warp, shape.addressing_lanes(), request);
    for (int matrix = 0; matrix < shape.matrices; ++matrix) {
      for (int lane = 0; lane < kWarpSize; ++lane) {
        uint16_t halves[2];
        for (int half = 0; half < 2; ++half) {
          const auto [row, column] = element_held(lane, half, shape.transposed);
          std::memcpy(&halves[half], rows[kSide * matrix + row] + column * sizeof(uint16_t),
                      sizeof(uint16_t));
        }
        warp[registers[matrix]][lane] = std::bit_cast<uint32_t>(halves);
      }
    }
  });
}

void decode_stmatrix(Decoder& decoder) {
  decoder.require_sm(90);
  const Shape shape = decode_shape(decoder);
  const Request request{decoder.address(shape.space), kRowBytes, false, true};
  const std::vector<Slot> registers = decoder.sources(kB32, shape.matrices);

  decoder.emit([=](Warp& warp, LaneMask) {
    warp.grid.counters.modes.insert(shape.mode);
    LaneBytes data;
    for (int matrix = 0; matrix < shape.matrices; ++matrix) {
      for (int lane = 0; lane < kWarpSize; ++lane) {
        for (int half = 0; half < 2; ++half) {
          const auto [row, column] = element_held(lane, half, shape.transposed);
          const uint16_t value = warp[registers[matrix]][lane] >> 16 * half;
          std::memcpy(&data[kSide * matrix + row][column * sizeof value], &value, sizeof value);
        }
      }
    }
    const LanePointers rows = access_memory(warp, shape.addressing_lanes(), request, &data);
    for (const int lane : Lanes{shape.addressing_lanes()}) std::memcpy(rows[lane], &data[lane], kRowBytes);
    ++warp.grid.events;
  });
}

}  // namespace

Forms matrix_move_forms() { return {{"ldmatrix", {decode_ldmatrix}}, {"stmatrix", {decode_stmatrix}}}; }

}  // namespace emulator
