#pragma once

#include "machine/shared_matrix.h"

namespace emulator {

enum class MmaKind { kF16, kTf32, kF8 };

// What tcgen05.mma multiplies. M and N are those of the whole group of blocks.
struct InstructionDescriptor {
  struct Input {
    const FloatFormat* format;
    bool k_major;
  };

  // Throws unless the manual allows it.
  InstructionDescriptor(uint32_t bits, MmaKind kind, uint32_t group_size);

  Input a, b;
  const FloatFormat* d;
  uint32_t m, n, k;
  bool negates;
};

// Where an input of tcgen05.mma lies in shared memory. Throws unless the manual allows it.
SharedMatrix::Layout read_matrix_descriptor(uint64_t bits, const InstructionDescriptor::Input& input);

}  // namespace emulator
