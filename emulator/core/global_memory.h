#pragma once

#include <cstdint>
#include <optional>

namespace emulator {

// Memory that nothing wrote holds this byte: a NaN in every floating-point type.
constexpr uint8_t kPoison = 0xff;

// A device address is the host address of the same byte.
struct Allocation {
  uint64_t base = 0, bytes = 0;
};

// Global memory as one device's kernels see it.
class GlobalMemory {
 public:
  virtual ~GlobalMemory() = default;

  // The live allocation that holds `address`, ready to be read and written until the launch ends.
  virtual std::optional<Allocation> find(uint64_t address) = 0;
};

}  // namespace emulator
