#pragma once

#include <string_view>
#include <vector>

#include "ptx/lexer.h"

namespace emulator {

enum class Space { kGeneric, kGlobal, kShared, kSharedCluster, kLocal, kParam };

// A variable or parameter in memory.
struct Declaration {
  std::string_view name;
  uint32_t alignment = 1;
  uint32_t bytes = 0;
  bool unsized = false;  // `name[]`: dynamic shared memory
  std::vector<uint8_t> initial;
};

// Reads what follows the state space: `.align 16 .b8 name[64] = {1, 2}`.
Declaration parse_declaration(Lexer& lexer);

constexpr uint64_t round_up(uint64_t value, uint64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace emulator
