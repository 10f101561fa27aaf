// Moves between registers, and conversions of addresses.
#include "instructions/lanewise.h"
#include "machine/memory.h"

namespace emulator {
namespace {

Type part_type(Decoder& decoder, const Type& whole) {
  const size_t count = decoder.peek().elements.size();
  if (whole.kind != Type::Kind::kBits || count == 3 || count > 4 || whole.bits / count < 8) {
    decoder.reject("a .", whole.name, " does not split into ", count, " parts");
  }
  return Type::integer(false, whole.bits / count);
}

void decode_unpack(Decoder& decoder, const Type& type) {
  const Type part = part_type(decoder, type);
  const std::vector<Slot> parts = decoder.destinations(part, type.bits / part.bits);
  const Slot whole = decoder.source(type);
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      const uint64_t value = warp[whole][lane];
      for (size_t i = 0; i < parts.size(); ++i) warp[parts[i]][lane] = value >> i * part.bits;
    }
  });
}

void decode_pack(Decoder& decoder, const Type& type, Slot whole) {
  const Type part = part_type(decoder, type);
  const std::vector<Slot> parts = decoder.sources(part, type.bits / part.bits);
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      uint64_t value = 0;
      for (size_t i = 0; i < parts.size(); ++i) value |= part.truncate(warp[parts[i]][lane]) << i * part.bits;
      warp[whole][lane] = value;
    }
  });
}

// There is no time here, but a loop that waits for the clock must end.
void decode_clock(Decoder& decoder, Slot result) {
  decoder.take();
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) warp[result][lane] = warp.grid.counters.warp_instructions;
  });
}

void decode_mov(Decoder& decoder) {
  const Type type =
      decoder.type({"pred", "b16", "b32", "b64", "u16", "u32", "u64", "s16", "s32", "s64", "f32", "f64"});
  decoder.mark_as_copy();
  if (decoder.peek().kind == Operand::Kind::kVector) return decode_unpack(decoder, type);
  const Slot result = decoder.destination(type);
  if (decoder.peek().kind == Operand::Kind::kVector) return decode_pack(decoder, type, result);
  const std::string_view name = decoder.peek().name;
  if (name == "%clock" || name == "%clock64" || name == "%globaltimer") return decode_clock(decoder, result);
  const auto [source, offset] = decoder.source_and_offset(type);
  emit_lanewise(decoder, [offset = offset](uint64_t a) { return a + offset; }, result, source);
}

void decode_cvta(Decoder& decoder) {
  const bool from_generic = decoder.accept("to");
  const Space space = decoder.space();
  if (space == Space::kGeneric) decoder.reject("expected a state space");
  const Type type = decoder.type({"u64"});
  const Slot result = decoder.destination(type);
  const auto [source, offset] = decoder.source_and_offset(type);
  const uint64_t change = offset + (from_generic ? -window_of(space) : window_of(space));
  emit_lanewise(decoder, [=](uint64_t address) { return address + change; }, result, source);
}

void decode_isspacep(Decoder& decoder) {
  const Space space = decoder.space();
  if (space == Space::kGeneric) decoder.reject("expected a state space");
  const Slot result = decoder.destination(kPredicate), address = decoder.source(kB64);
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      const Location location = locate_generic(warp[address][lane]);
      const bool is_own =
          location.space == Space::kSharedCluster && location.address >> kRankShift == warp.block.rank;
      warp[result][lane] = space == Space::kShared ? is_own : location.space == space;
    }
  });
}

void decode_mapa(Decoder& decoder) {
  decoder.require_sm(90);
  const uint64_t window = decoder.accept("shared::cluster") ? 0 : window_of(Space::kShared);
  const Type type = decoder.type({"u32", "u64"});
  const Slot result = decoder.destination(type);
  const auto [source, offset] = decoder.source_and_offset(type);
  const auto map = [window, offset = offset](uint64_t address, uint32_t rank) {
    return window | rank << kRankShift | ((address + offset) & kOffsetMask);
  };
  emit_lanewise(decoder, map, result, source, decoder.source(kB32));
}

void decode_getctarank(Decoder& decoder) {
  decoder.require_sm(90);
  decoder.accept("shared::cluster");
  decode_lanewise(
      decoder, [](uint32_t address) { return address >> kRankShift; }, kB32, decoder.type({"u32", "u64"}));
}

}  // namespace

Forms move_forms() {
  return {{"mov", {decode_mov}},
          {"cvta", {decode_cvta}},
          {"isspacep", {decode_isspacep}},
          {"mapa", {decode_mapa}},
          {"getctarank", {decode_getctarank}}};
}

}  // namespace emulator
