// Exchanges among the lanes of a warp.
#include "instructions/lanewise.h"
#include "instructions/reduction.h"

namespace emulator {
namespace {

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

// `control` holds the segment mask in bits 8-12 and the clamp in bits 0-4.
std::optional<int> shuffle_source(Shuffle mode, int lane, uint64_t operand, uint64_t control) {
  const int distance = operand & 31, segment = control >> 8 & 31;
  const int bound = (lane & segment) | (control & 31 & ~segment);
  if (mode == Shuffle::kUp) return lane - distance >= bound ? std::optional(lane - distance) : std::nullopt;
  const int source = mode == Shuffle::kDown        ? lane + distance
                     : mode == Shuffle::kButterfly ? lane ^ distance
                                                   : (lane & segment) | (distance & ~segment);
  return source <= bound ? std::optional(source) : std::nullopt;
}

void decode_shfl(Decoder& decoder) {
  decoder.expect("sync");
  const std::string_view name = decoder.expect_any({"up", "down", "bfly", "idx"});
  const Shuffle mode = name == "up"     ? Shuffle::kUp
                       : name == "down" ? Shuffle::kDown
                       : name == "bfly" ? Shuffle::kButterfly
                                        : Shuffle::kIndex;
  const Type type = decoder.type({"b32"});
  const auto results = decoder.destination_and_predicate(type);
  const Slot value = decoder.source(type), operand = decoder.source(type), control = decoder.source(type);
  decoder.gather_members();

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    const Register values = warp[value];
    for (const int lane : Lanes{lanes}) {
      const std::optional<int> source = shuffle_source(mode, lane, warp[operand][lane], warp[control][lane]);
      const int from = source.value_or(lane);
      warp[results.first][lane] = lanes >> from & 1 ? values[from] : UINT64_MAX;  // undefined, so poison
      warp[results.second][lane] = source.has_value();
    }
  });
}

void decode_vote(Decoder& decoder) {
  decoder.expect("sync");
  const std::string_view mode = decoder.expect_any({"all", "any", "uni", "ballot"});
  const bool is_ballot = mode == "ballot", if_all = mode != "any", if_none = mode == "uni",
             if_some = mode == "any";
  const Slot result = decoder.destination(is_ballot ? decoder.type({"b32"}) : decoder.type({"pred"}));
  const Predicate vote = decoder.predicate();
  const Slot members = decoder.gather_members();

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    const LaneMask ayes = warp.lanes_where(vote);
    for (const int lane : Lanes{lanes}) {
      const LaneMask voters = warp[members][lane] & lanes, ballot = ayes & voters;
      const bool carried =
          (if_all && ballot == voters) || (if_none && ballot == 0) || (if_some && ballot != 0);
      warp[result][lane] = is_ballot ? ballot : carried;
    }
  });
}

void decode_elect(Decoder& decoder) {
  decoder.require_sm(90);
  decoder.expect("sync");
  if (decoder.peek().kind != Operand::Kind::kPair) decoder.reject("expected `lane|predicate`");
  const auto results = decoder.destination_and_predicate(kB32);
  const Slot members = decoder.gather_members();

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      const int leader = std::countr_zero(warp[members][lane] & lanes);
      warp[results.first][lane] = leader;
      warp[results.second][lane] = lane == leader;
    }
  });
}

// Each lane folds in the values of its members, starting from `start(own value)`.
template <class Start, class Fold>
void emit_fold(Decoder& decoder, const Type& result_type, const Type& type, Start start, Fold fold) {
  const Slot result = decoder.destination(result_type), value = decoder.source(type);
  const Slot members = decoder.gather_members();
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    const Register values = warp[value];
    for (const int lane : Lanes{lanes}) {
      uint64_t total = start(lane, values[lane]);
      for (const int other : Lanes{LaneMask(warp[members][lane] & lanes & ~(1u << lane))}) {
        total = fold(total, values[lane], other, values[other]);
      }
      warp[result][lane] = total;
    }
  });
}

void decode_redux(Decoder& decoder) {
  decoder.require_sm(80);
  decoder.expect("sync");
  const std::string_view name = decoder.expect_any({"add", "min", "max", "and", "or", "xor"});
  const bool is_arithmetic = name == "add" || name == "min" || name == "max";
  const Type type = is_arithmetic ? decoder.type({"u32", "s32"}) : decoder.type({"b32"});
  const auto fold = [reduce = reduction_named(name, type)](uint64_t total, uint64_t, int, uint64_t value) {
    return reduce(total, value);
  };
  emit_fold(decoder, type, type, [](int, uint64_t own) { return own; }, fold);
}

void decode_match(Decoder& decoder) {
  decoder.expect("any");
  decoder.expect("sync");
  const Type type = decoder.type({"b32", "b64"});
  const auto fold = [type](uint64_t equals, uint64_t own, int other, uint64_t value) {
    return equals | uint64_t{type.truncate(own ^ value) == 0} << other;
  };
  emit_fold(decoder, kB32, type, [](int lane, uint64_t) { return uint64_t{1} << lane; }, fold);
}

void decode_activemask(Decoder& decoder) {
  const Slot result = decoder.destination(decoder.type({"b32"}));
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) warp[result][lane] = lanes;
  });
}

}  // namespace

Forms collective_forms() {
  return {{"shfl", {decode_shfl}},   {"vote", {decode_vote}},   {"elect", {decode_elect}},
          {"redux", {decode_redux}}, {"match", {decode_match}}, {"activemask", {decode_activemask}}};
}

}  // namespace emulator
