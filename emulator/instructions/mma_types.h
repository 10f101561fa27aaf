#pragma once

#include "ptx/decoder.h"

namespace emulator {

// The types of D, A and B, as mma and wgmma both spell them.
struct MmaTypes {
  Type d, a, b;

  static MmaTypes decode(Decoder& decoder) {
    const Decoder::Names inputs = {"f16", "bf16", "tf32", "e4m3", "e5m2"};
    const MmaTypes types{decoder.type({"f16", "f32"}), decoder.type(inputs), decoder.type(inputs)};
    const bool is_fp8 = types.a.bits == 8 && types.b.bits == 8;
    if (!is_fp8 && types.a.format != types.b.format) decoder.reject("A and B must have the same type");
    if (!is_fp8 && types.d.bits == 16 && types.a.format != &kF16) {
      decoder.reject("it accumulates in .f32 only");
    }
    return types;
  }
};

}  // namespace emulator
