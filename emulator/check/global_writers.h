#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <unordered_map>

namespace emulator {

// Which block last wrote each byte of global memory in this launch.
class GlobalWriters {
 public:
  // A block other than `block` that has written any of these bytes.
  std::optional<uint64_t> rival(uint64_t address, uint64_t bytes, uint64_t block) const;
  void claim(uint64_t address, uint64_t bytes, uint64_t block);

 private:
  static constexpr uint64_t kPageBytes = 1024;
  using Page = std::array<uint32_t, kPageBytes>;  // the block's index + 1; 0 for none

  std::unordered_map<uint64_t, Page> pages_;
  uint64_t lowest_ = UINT64_MAX, highest_ = 0;  // most reads lie outside all that was written
};

}  // namespace emulator
