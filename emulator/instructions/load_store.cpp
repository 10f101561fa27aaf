// Loads, stores and atomics, and the hints that go with them.
#include <algorithm>
#include <cstring>

#include "instructions/lanewise.h"
#include "instructions/reduction.h"
#include "machine/memory.h"

namespace emulator {
namespace {

constexpr uint64_t kCacheLineBytes = 128;

struct Semantics {
  bool strong = false;
  Order acquire = Order::kRelaxed, release = Order::kRelaxed;
};

Semantics decode_semantics(Decoder& decoder, Decoder::Names allowed) {
  const std::string_view name = decoder.accept_any(allowed);
  if (decoder.accept_any({"cta", "cluster", "gpu", "sys"}) == "cluster") decoder.require_sm(90);
  const auto order = [&](std::string_view half) {
    return name == half || name == "acq_rel" ? Order::kOrdered : Order::kRelaxed;
  };
  return {!name.empty() && name != "weak", order("acquire"), order("release")};
}

// Returns whether a cache policy follows the other operands.
bool skip_cache_hints(Decoder& decoder) {
  decoder.accept_any(
      {"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  decoder.accept_any({"L2::evict_normal", "L2::evict_first", "L2::evict_last"});
  return decoder.accept("L2::cache_hint");
}

Type memory_type(Decoder& decoder) {
  return decoder.type(
      {"b8", "b16", "b32", "b64", "u8", "u16", "u32", "u64", "s8", "s16", "s32", "s64", "f32", "f64"});
}

uint32_t vector_length(Decoder& decoder, const Type& type) {
  const std::string_view name = decoder.accept_any({"v2", "v4", "v8"});
  const uint32_t length = name.empty() ? 1 : name[1] - '0';
  if (length * type.bytes() > kMaxLaneBytes) {
    decoder.reject("a vector holds at most ", kMaxLaneBytes, " bytes");
  }
  if (length * type.bytes() == kMaxLaneBytes) decoder.require_sm(100);
  return length;
}

std::vector<Slot> halves_of(Slot wide) { return {wide, wide == kSink ? kSink : wide + 1}; }

uint64_t read_element(const uint8_t* bytes, const Type& type) {
  uint64_t value = 0;
  switch (type.bits) {
    case 8: value = *bytes; break;
    case 16: std::memcpy(&value, bytes, 2); break;
    case 32: std::memcpy(&value, bytes, 4); break;
    default: std::memcpy(&value, bytes, 8);
  }
  return type.extend(value);
}

LaneBytes pack_lanes(Warp& warp, LaneMask lanes, const std::vector<Slot>& values, const Type& type) {
  LaneBytes data;
  const uint32_t bytes = type.bytes();
  for (size_t i = 0; i < values.size(); ++i) {
    const Register& value = warp[values[i]];
    for (const int lane : Lanes{lanes}) copy_lane(&data[lane][i * bytes], &value[lane], bytes);
  }
  return data;
}

void acquire_flags(Warp& warp, LaneMask lanes, const LanePointers& pointers, Order order) {
  const auto& flags = warp.block.cluster.flags;
  for (const int lane : Lanes{lanes}) {
    if (const auto flag = flags.find(pointers[lane]); flag != flags.end()) {
      warp.clock.acquire_from(flag->second, order);
    }
  }
}

void release_flags(Warp& warp, LaneMask lanes, const LanePointers& pointers, Order order) {
  if (order == Order::kRelaxed && !warp.clock.has_fenced()) return;
  for (const int lane : Lanes{lanes}) {
    warp.clock.release_to(warp.block.cluster.flags[pointers[lane]], order, lanes);
  }
}

// A strong read of the same place as last time is a spin loop.
Step yield_if_polling(Warp& warp, const uint8_t* place) {
  if (!warp.polls_again(reinterpret_cast<uint64_t>(place))) return Step::kNext;
  return warp.wait(Step::kYield, [] { return "spins on a value in memory"; });
}

void decode_ld(Decoder& decoder) {
  const Semantics semantics = decode_semantics(decoder, {"weak", "volatile", "relaxed", "acquire"});
  const Space space = decoder.space();
  decoder.accept_any({"ca", "cg", "cs", "lu", "cv"});
  if (space == Space::kGlobal) decoder.accept("nc");
  decoder.accept_any({"L2::64B", "L2::128B", "L2::256B"});
  const bool has_policy = skip_cache_hints(decoder);
  const bool is_wide = decoder.has("b128");
  const Type type = is_wide ? kB64 : memory_type(decoder);
  const std::vector<Slot> values = is_wide ? halves_of(decoder.destination(decoder.type({"b128"})))
                                           : decoder.destinations(type, vector_length(decoder, type));
  const Request request{decoder.address(space), uint32_t(values.size() * type.bytes()), true, false,
                        semantics.strong};
  if (has_policy) decoder.source(kB64);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    const LanePointers pointers = access_memory(warp, lanes, request);
    for (size_t i = 0; i < values.size(); ++i) {
      Register& value = warp[values[i]];
      for (const int lane : Lanes{lanes}) value[lane] = read_element(pointers[lane] + i * type.bytes(), type);
    }
    if (!semantics.strong) return Step::kNext;
    acquire_flags(warp, lanes, pointers, semantics.acquire);
    return yield_if_polling(warp, pointers[*Lanes{lanes}]);
  });
}

void decode_st(Decoder& decoder) {
  const Semantics semantics = decode_semantics(decoder, {"weak", "volatile", "relaxed", "release"});
  if (decoder.has("const")) decoder.reject("constant memory cannot be written");
  const Space space = decoder.space();
  decoder.accept_any({"wb", "cg", "cs", "wt"});
  const bool has_policy = skip_cache_hints(decoder);
  const Type type = memory_type(decoder);
  const uint32_t length = vector_length(decoder, type);
  const Request request{decoder.address(space), length * type.bytes(), false, true, semantics.strong};
  const std::vector<Slot> values = decoder.sources(type, length);
  if (has_policy) decoder.source(kB64);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    const LaneBytes data = pack_lanes(warp, lanes, values, type);
    const LanePointers pointers = access_memory(warp, lanes, request, &data);
    for (const int lane : Lanes{lanes}) copy_lane(pointers[lane], &data[lane], request.bytes);
    if (semantics.strong) release_flags(warp, lanes, pointers, semantics.release);
    ++warp.grid.events;
  });
}

void decode_st_async(Decoder& decoder) {
  decoder.require_sm(90);
  decoder.expect("async");
  decoder.accept("weak");
  decoder.expect("mbarrier::complete_tx::bytes");
  const Space space = decoder.accept("shared::cluster") ? Space::kSharedCluster : Space::kGeneric;
  const Type type = decoder.type({"b32", "b64", "u32", "u64", "s32", "s64", "f32", "f64"});
  const Address to = decoder.address(space);
  const std::vector<Slot> values = decoder.sources(type, vector_length(decoder, type));
  const Address signal = decoder.address(space);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    const LaneBytes data = pack_lanes(warp, lanes, values, type);
    for (const int lane : Lanes{lanes}) {
      const uint32_t bytes = values.size() * type.bytes();
      const SharedLocation place = locate_shared(warp, locate(warp, to, lane), bytes, bytes);
      start_delivery(warp, lane, Access::Engine::kStAsync, place, bytes,
                     locate_mbarrier(warp, locate(warp, signal, lane)),
                     [bytes, value = data[lane]](uint8_t* destination) {
                       std::memcpy(destination, value.data(), bytes);
                     });
    }
  });
}

// atom and red
void decode_atomic(Decoder& decoder) {
  const bool returns = decoder.mnemonic() == "atom";
  const Semantics semantics = returns
                                  ? decode_semantics(decoder, {"relaxed", "acquire", "release", "acq_rel"})
                                  : decode_semantics(decoder, {"relaxed", "release"});
  const Space space = decoder.space();
  const bool has_policy = decoder.accept("L2::cache_hint");
  const Type type = decoder.type(
      {"b16", "b32", "b64", "u32", "u64", "s32", "s64", "f16", "f16x2", "bf16", "bf16x2", "f32", "f64"});
  if (type.is_float() && type.format->bits == 16) decoder.expect("noftz");
  const std::string_view name =
      type.is_float()
          ? decoder.expect_any({"add"})
          : decoder.expect_any({"add", "and", "or", "xor", "min", "max", "inc", "dec", "cas", "exch"});
  const Reduction reduce = reduction_named(name, type);
  const bool compares = name == "cas";
  const Slot result = returns ? decoder.destination(type) : kSink;
  const Request request{decoder.address(space), uint32_t(type.bytes()), true, true, true};
  const Slot expected = compares ? decoder.source(type) : kSink, operand = decoder.source(type);
  if (has_policy) decoder.source(kB64);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    const LanePointers pointers = access_memory(warp, lanes, request);
    for (const int lane : Lanes{lanes}) {
      const uint64_t old = read_element(pointers[lane], type);
      const bool refused = compares && old != type.extend(warp[expected][lane]);
      const uint64_t updated = refused ? old : type.extend(reduce(old, warp[operand][lane]));
      std::memcpy(pointers[lane], &updated, request.bytes);
      warp[result][lane] = old;
      warp.grid.events += updated != old;
    }
    if (returns) acquire_flags(warp, lanes, pointers, semantics.acquire);
    release_flags(warp, lanes, pointers, semantics.release);
    return returns ? yield_if_polling(warp, pointers[*Lanes{lanes}]) : Step::kNext;
  });
}

void decode_prefetch(Decoder& decoder) {
  const std::string_view what =
      decoder.expect_any({"L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"});
  const Address address = decoder.address(decoder.space());
  if (what == "tensormap") {
    decoder.require_sm(90);
    return decoder.emit_nothing();
  }
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    std::set<uint64_t> lines;
    for (const int lane : Lanes{lanes}) {
      const Location location = locate(warp, address, lane);
      if (location.space == Space::kGlobal) lines.insert(location.address / kCacheLineBytes);
    }
    count_prefetch(warp, lines.size() * kCacheLineBytes);
  });
}

void decode_createpolicy(Decoder& decoder) {
  decoder.expect("fractional");
  decoder.expect_any({"L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged"});
  decoder.accept_any({"L2::evict_first", "L2::evict_unchanged"});
  const Slot policy = decoder.destination(decoder.type({"b64"}));
  if (decoder.operands_left() != 0) decoder.source(kB32);
  emit_lanewise(decoder, [] { return 0; }, policy);
}

}  // namespace

Forms load_store_forms() {
  return {{"ld", {decode_ld}},
          {"st", {decode_st}},
          {"st", {decode_st_async, [](const Decoder& decoder) { return decoder.has("async"); }}},
          {"atom", {decode_atomic}},
          {"red", {decode_atomic}},
          {"prefetch", {decode_prefetch}},
          {"createpolicy", {decode_createpolicy}}};
}

}  // namespace emulator
