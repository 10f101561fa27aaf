// Floating-point arithmetic. An `.approx` instruction gives the correctly rounded result, or the worst that
// the manual allows, as EMULATOR_APPROX says. Neither is the hardware's, bit for bit.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <numbers>
#include <span>

#include "instructions/lanewise.h"
#include "machine/block.h"
#include "ptx/approximation.h"

namespace emulator {
namespace {

// An instruction's type, and what it does to inputs and results.
struct Style {
  Type type;
  bool flushes = false, saturates = false, relu = false;

  double read(uint64_t code) const { return type.format->decode(flushes ? type.format->flush(code) : code); }

  uint64_t write(double value) const {
    if (saturates) value = value > 0 ? std::min(value, 1.0) : 0;
    if (relu && value <= 0) value = 0;
    const uint64_t code = type.format->encode(value);
    return flushes ? type.format->flush(code) : code;
  }
};

Style decode_style(Decoder& decoder, Decoder::Names types) {
  Style style{decoder.type(types)};
  style.flushes = decoder.accept("ftz");
  if (style.type.format == &kBf16) decoder.require_sm(80);
  return style;
}

Style decode_style(Decoder& decoder) {
  return decode_style(decoder, {"f16", "f16x2", "bf16", "bf16x2", "f32", "f64"});
}

// add, sub, mul and fma, which from sm_100 on also take pairs of float32.
Style decode_arithmetic_style(Decoder& decoder) {
  if (decoder.has("f32x2")) {
    decoder.require_sm(100);
    return decode_style(decoder, {"f32x2"});
  }
  Style style = decode_style(decoder);
  style.saturates = decoder.accept("sat");
  return style;
}

// `compute` takes floats or doubles. Half types are computed as doubles and then rounded.
template <class Compute, class... Slots>
void emit_styled(Decoder& decoder, const Style& style, Compute compute, Slot result, Slots... sources) {
  const bool is_f32 = style.type.format == &kF32;
  if (is_f32 && !style.saturates) {
    // Softmax spends its time here, so these forms stay in the host's floats.
    const auto plain = [=](auto... codes) { return code_of(compute(as_float(codes)...)); };
    if (style.type.elements() == 1 && !style.flushes)
      return emit_lanewise(decoder, plain, result, sources...);
    const auto lean = [=, flushes = style.flushes, is_pair = style.type.elements() == 2](auto... codes) {
      const auto flush = [=](uint64_t code) {
        return flushes && (code & 0x7f800000) == 0 ? code & 0x80000000 : code;
      };
      const uint64_t low = flush(plain(flush(codes)...));
      return is_pair ? flush(plain(flush(codes >> 32)...)) << 32 | low : low;
    };
    return emit_lanewise(decoder, lean, result, sources...);
  }
  const auto general = [=](auto... codes) {
    uint64_t packed = 0;
    for (int shift = 0; shift < style.type.bits; shift += style.type.format->bits) {
      const double value = is_f32 ? compute(static_cast<float>(style.read(codes >> shift))...)
                                  : compute(style.read(codes >> shift)...);
      packed |= style.write(value) << shift;
    }
    return packed;
  };
  emit_lanewise(decoder, general, result, sources...);
}

// Returns the destination and the sources.
template <int kSources, class Compute>
auto decode_styled(Decoder& decoder, const Style& style, Compute compute) {
  std::array<Slot, 1 + kSources> slots{decoder.destination(style.type)};
  for (Slot& source : std::span(slots).subspan(1)) source = decoder.source(style.type);
  std::apply([&](auto... each) { emit_styled(decoder, style, compute, each...); }, slots);
  return slots;
}

// As above, with a rounding modifier. The host rounds float32 and float64 in any direction.
template <int kSources, class Compute>
void decode_rounded(Decoder& decoder, const Style& style, bool must_say, Compute compute) {
  const Decoder::Names roundings = {"rn", "rz", "rm", "rp"};
  const std::string_view rounding = must_say ? decoder.expect_any(roundings) : decoder.accept_any(roundings);
  decode_styled<kSources>(decoder, style, compute);
  if (rounding.empty() || rounding == "rn") return;
  if (style.type.format->bits < 32) decoder.reject("half types round only to nearest");
  const int mode = rounding == "rz" ? FE_TOWARDZERO : rounding == "rm" ? FE_DOWNWARD : FE_UPWARD;
  decoder.last_emitted() = [mode, execute = decoder.last_emitted()](Warp& warp, LaneMask lanes) {
    const int previous = std::fegetround();
    std::fesetround(mode);
    const Step step = execute(warp, lanes);
    std::fesetround(previous);
    return step;
  };
}

// add, sub and mul
template <class Operation>
void decode_arithmetic(Decoder& decoder) {
  const Style style = decode_arithmetic_style(decoder);
  if (style.type.format == &kBf16) decoder.require_sm(90);
  decode_rounded<2>(decoder, style, false, Operation());
}

void decode_fma(Decoder& decoder) {
  Style style = decode_arithmetic_style(decoder);
  style.relu = style.type.format->bits == 16 && decoder.accept("relu");
  decode_rounded<3>(decoder, style, true, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
}

// Of an instruction with this result type, at this value of its last operand.
using Accuracy = ErrorBound (*)(const FloatFormat& format, double operand);

template <int kUlps>
ErrorBound within_ulps(const FloatFormat&, double) {
  return {.ulps = kUlps};
}

// Hardware gives one operand one result, so a hash of the operand chooses a mixed error's direction.
bool errs_upward(Approx approx, double operand) {
  if (approx != Approx::kMixed) return approx == Approx::kUp;
  return std::bit_cast<uint64_t>(operand) * 0x9e3779b97f4a7c15 >> 63;
}

// The manual gives the exact result for each zero, infinity and NaN, and no bound for float64.
template <int kSources, class Compute>
void decode_inexact(Decoder& decoder, const Style& style, Compute compute, Accuracy accuracy) {
  const auto slots = decode_styled<kSources>(decoder, style, compute);
  const FloatFormat* const format = style.type.format;
  if (format == &kF64) return;
  decoder.last_emitted() = [=, exactly = decoder.last_emitted()](Warp& warp, LaneMask lanes) {
    const Approx approx = warp.grid.options.approx;
    if (approx == Approx::kExact) return exactly(warp, lanes);
    for (const int lane : Lanes{lanes}) {
      uint64_t packed = 0;
      for (int shift = 0; shift < style.type.bits; shift += format->bits) {
        std::array<double, kSources> operands;
        for (int i = 0; i < kSources; ++i) operands[i] = style.read(warp[slots[1 + i]][lane] >> shift);
        double value = std::apply(compute, operands);
        if (std::ranges::all_of(operands, [](double each) { return std::isnormal(each); })) {
          value = worst_result(*format, value, accuracy(*format, operands.back()),
                               errs_upward(approx, operands.back()));
        }
        packed |= style.write(value) << shift;
      }
      warp[slots[0]][lane] = packed;
    }
    return Step::kNext;
  };
}

void decode_div(Decoder& decoder) {
  const Style style = decode_style(decoder, {"f32", "f64"});
  if (style.type.bits == 32 && decoder.accept("approx")) {
    // It multiplies by a reciprocal, which is flushed to zero for the largest divisors.
    const auto divide = [](auto a, auto b) {
      return std::abs(b) > 0x1p126f ? a * std::copysign(decltype(b){0}, b) : a / b;
    };
    const auto accuracy = [](const FloatFormat&, double b) {
      return ErrorBound{std::abs(b) > 0x1p126 ? 0 : 2};
    };
    return decode_inexact<2>(decoder, style, divide, accuracy);
  }
  if (style.type.bits == 32 && decoder.accept("full")) {
    return decode_inexact<2>(decoder, style, std::divides(), within_ulps<2>);
  }
  decode_rounded<2>(decoder, style, true, std::divides());
}

template <class Compute>
void decode_exact_or_approximate(Decoder& decoder, Compute compute, Accuracy accuracy) {
  const Style style = decode_style(decoder, {"f32", "f64"});
  if (decoder.accept("approx")) return decode_inexact<1>(decoder, style, compute, accuracy);
  decode_rounded<1>(decoder, style, true, compute);
}

void decode_rcp(Decoder& decoder) {
  decode_exact_or_approximate(decoder, [](auto a) { return 1 / a; }, within_ulps<1>);
}

void decode_sqrt(Decoder& decoder) {
  decode_exact_or_approximate(
      decoder, [](auto a) { return std::sqrt(a); },
      [](const FloatFormat&, double) { return ErrorBound{.relative = 0x1p-23}; });
}

ErrorBound ex2_accuracy(const FloatFormat& format, double) {
  if (&format == &kF32) return {.ulps = 2};
  return {.relative = std::exp2(&format == &kF16 ? -9.9 : -7)};
}

ErrorBound lg2_accuracy(const FloatFormat&, double a) {
  return a > 0.5 && a < 2 ? ErrorBound{.absolute = 0x1p-22} : ErrorBound{.relative = 0x1p-22};
}

// The second bound holds up to 100 pi. Beyond that there is none, so it stands in.
ErrorBound sine_accuracy(const FloatFormat&, double a) {
  return {.absolute = std::exp2(std::abs(a) <= 2 * std::numbers::pi ? -20.5 : -14.7)};
}

ErrorBound tanh_accuracy(const FloatFormat& format, double) {
  if (&format == &kF32) return {.relative = 0x1p-11};
  return {.absolute = std::exp2(&format == &kF16 ? -10.987 : -8)};
}

ErrorBound rsqrt_accuracy(const FloatFormat&, double) { return {.relative = std::exp2(-22.9)}; }

void decode_approximate(Decoder& decoder) {
  using Function = std::pair<double (*)(double), Accuracy>;
  static const std::map<std::string_view, Function> functions = {
      {"ex2", {[](double a) { return std::exp2(a); }, ex2_accuracy}},
      {"lg2", {[](double a) { return std::log2(a); }, lg2_accuracy}},
      {"sin", {[](double a) { return std::sin(a); }, sine_accuracy}},
      {"cos", {[](double a) { return std::cos(a); }, sine_accuracy}},
      {"tanh", {[](double a) { return std::tanh(a); }, tanh_accuracy}},
      {"rsqrt", {[](double a) { return 1 / std::sqrt(a); }, rsqrt_accuracy}},
  };
  const std::string_view name = decoder.mnemonic();
  decoder.expect("approx");
  const Style style = name == "ex2" || name == "tanh"
                          ? decode_style(decoder, {"f16", "f16x2", "bf16", "bf16x2", "f32"})
                      : name == "rsqrt" ? decode_style(decoder, {"f32", "f64"})
                                        : decode_style(decoder, {"f32"});
  if (style.type.format == &kBf16) decoder.require_sm(90);
  const auto [function, accuracy] = functions.at(name);
  decode_inexact<1>(
      decoder, style, [function = function](auto a) -> decltype(a) { return function(a); }, accuracy);
  if (name != "ex2") return;
  decoder.last_emitted() = [execute = decoder.last_emitted()](Warp& warp, LaneMask lanes) {
    ++warp.grid.counters.exponentials;
    warp.grid.counters.exponentials_during_mma += warp.block.tensor_memory.mmas_in_flight != 0;
    return execute(warp, lanes);
  };
}

// abs and neg
void decode_sign(Decoder& decoder) {
  const bool negates = decoder.mnemonic() == "neg";
  decode_styled<1>(decoder, decode_style(decoder), [=](auto a) { return negates ? -a : std::abs(a); });
}

void decode_copysign(Decoder& decoder) {
  const Style style{decoder.type({"f32", "f64"})};
  decode_styled<2>(decoder, style, [](auto sign, auto magnitude) { return std::copysign(magnitude, sign); });
}

// min and max
void decode_extreme(Decoder& decoder) {
  const Style style = decode_style(decoder);
  const bool is_min = decoder.mnemonic() == "min", keeps_nan = decoder.accept("NaN");
  const auto pick = [=](auto a, auto b) {
    if (std::isnan(a) || std::isnan(b)) return std::isnan(a) == keeps_nan ? a : b;
    const bool a_is_less = a == b ? std::signbit(a) : a < b;
    return a_is_less == is_min ? a : b;
  };
  if (decoder.operands_left() != 4 || style.type.format != &kF32) {
    decode_styled<2>(decoder, style, pick);
  } else {
    decoder.require_sm(100);
    decode_styled<3>(decoder, style, [=](auto a, auto b, auto c) { return pick(pick(a, b), c); });
  }
}

}  // namespace

Forms floating_forms() {
  return {{"add", {decode_arithmetic<std::plus<>>, has_float_type}},
          {"sub", {decode_arithmetic<std::minus<>>, has_float_type}},
          {"mul", {decode_arithmetic<std::multiplies<>>, has_float_type}},
          {"mad", {decode_fma, has_float_type}},
          {"div", {decode_div, has_float_type}},
          {"abs", {decode_sign, has_float_type}},
          {"neg", {decode_sign, has_float_type}},
          {"min", {decode_extreme, has_float_type}},
          {"max", {decode_extreme, has_float_type}},
          {"fma", {decode_fma}},
          {"rcp", {decode_rcp}},
          {"sqrt", {decode_sqrt}},
          {"copysign", {decode_copysign}},
          {"ex2", {decode_approximate}},
          {"lg2", {decode_approximate}},
          {"sin", {decode_approximate}},
          {"cos", {decode_approximate}},
          {"tanh", {decode_approximate}},
          {"rsqrt", {decode_approximate}}};
}

}  // namespace emulator
