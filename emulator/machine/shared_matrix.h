#pragma once

#include "machine/block.h"
#include "machine/swizzle.h"
#include "machine/tensor_core.h"

namespace emulator {

// An MMA operand in shared memory, 32 bytes deep in K. A line is a row of A or a column of B.
class SharedMatrix {
 public:
  struct Layout {
    uint32_t start, leading_offset, stride_offset;  // bytes
    uint32_t swizzle_bytes;
    bool k_major;
    uint32_t atom_bytes = kChunkBytes;  // what the swizzle keeps together

    // wgmma's descriptors and tcgen05's differ in how they spell the swizzle.
    static Layout of_descriptor(uint64_t bits, uint32_t swizzle_bytes, bool k_major);
    std::string name() const {
      return (k_major ? "K-major " : "MN-major ") + swizzle_name(swizzle_bytes, atom_bytes);
    }
  };

  // Throws unless the lines lie in the block's shared memory.
  SharedMatrix(Block& block, const Layout& layout, const FloatFormat& format, int first_line, int lines);

  void add_to(Footprint& footprint) const;
  MatrixView read(float* buffer) const;

 private:
  const uint8_t* shared_;
  const FloatFormat* format_;
  int lines_;
  bool k_major_;
  std::vector<uint32_t> chunks_;  // the address of each 16 bytes, along the major axis first
};

}  // namespace emulator
