#include "machine/mma_descriptors.h"

#include "ptx/message.h"

namespace emulator {
namespace {

constexpr uint32_t field(uint64_t bits, int first, int count) { return bits >> first & ((1u << count) - 1); }

template <class... Parts>
void require(bool holds, const char* descriptor, uint64_t bits, const Parts&... why) {
  if (!holds) fail(Fault::Kind::kIllegalInstruction, descriptor, " descriptor ", Hex{bits}, ": ", why...);
}

const FloatFormat* input_format(MmaKind kind, uint32_t code) {
  switch (kind) {
    case MmaKind::kF16: return code == 0 ? &kF16 : code == 1 ? &kBf16 : nullptr;
    case MmaKind::kTf32: return code == 2 ? &kTf32 : nullptr;
    default: return code == 0 ? &kE4m3 : code == 1 ? &kE5m2 : nullptr;
  }
}

}  // namespace

InstructionDescriptor::InstructionDescriptor(uint32_t bits, MmaKind kind, uint32_t group_size)
    : a{input_format(kind, field(bits, 7, 3)), field(bits, 15, 1) == 0},
      b{input_format(kind, field(bits, 10, 3)), field(bits, 16, 1) == 0},
      d(field(bits, 4, 2) == 0 ? &kF16 : &kF32),
      m(field(bits, 24, 5) << 4),
      n(field(bits, 17, 6) << 3),
      negates(field(bits, 13, 1) != field(bits, 14, 1)) {
  const auto need = [&](bool holds, const auto&... why) { require(holds, "instruction", bits, why...); };
  constexpr uint32_t kZeroBits = 1 << 2 | 1 << 3 | 1 << 6 | 1 << 23 | 7u << 29;
  need((bits & kZeroBits) == 0, "bits ", Hex{bits & kZeroBits}, " must be 0 in a dense floating-point MMA");
  need(a.format && b.format,
       "an input's type is not of this .kind, or has 4 or 6 bits, which is not emulated");
  need(kind == MmaKind::kF8 || a.format == b.format, "A and B must have the same type");
  need(field(bits, 4, 2) <= 1 && (d == &kF32 || kind == MmaKind::kF8 || a.format == &kF16),
       "D cannot have that type with inputs of .", a.format->name);
  need(m == 64 * group_size || m == 128 * group_size, "M must be ", 64 * group_size, " or ", 128 * group_size,
       ", not ", m);
  const uint32_t step = (kind == MmaKind::kF8 && !b.k_major ? 16 : 8) * group_size;
  need(n != 0 && n <= kMaxMmaColumns && n % step == 0, "N must be a multiple of ", step, " up to 256, not ",
       n);
  k = kMmaDepthBytes * 8 / a.format->bits;
}

SharedMatrix::Layout read_matrix_descriptor(uint64_t bits, const InstructionDescriptor::Input& input) {
  const auto need = [&](bool holds, const auto&... why) { require(holds, "matrix", bits, why...); };
  const uint32_t mode = field(bits, 61, 3);
  need(field(bits, 46, 3) == 1 && field(bits, 53, 8) == 0, "bits 46-48 must be 0b001, and bits 53-60 zero");
  need(field(bits, 49, 4) == 0, "a base offset or an absolute leading address is not emulated");
  need(mode % 2 == 0 || mode == 1, "there is no swizzle mode ", mode);
  need((mode == 1) == (input.format == &kTf32 && !input.k_major),
       "MN-major tf32 needs swizzle mode 1, of 32-byte atoms, and nothing else may use it");
  constexpr uint32_t kSwizzleBytes[] = {0, 128, 64, 32};
  auto layout = SharedMatrix::Layout::of_descriptor(bits, kSwizzleBytes[(mode + 1) / 2], input.k_major);
  if (mode == 1) layout.atom_bytes = 32;
  return layout;
}

}  // namespace emulator
