#pragma once

#include <string_view>
#include <vector>

#include "ptx/lexer.h"
#include "ptx/program.h"

namespace emulator {

// An operand as written, before its names are looked up.
struct Operand {
  enum class Kind {
    kName,     // a register, variable, label or `_`, plus `value`
    kInteger,  //
    kFloat32,  // `value` holds the bits
    kFloat64,  //
    kAddress,  // [elements...]
    kVector,   // {elements...}
    kList,     // (elements...)
    kPair,     // first|second
  };

  Kind kind = Kind::kName;
  std::string_view name;
  uint64_t value = 0;
  bool negated = false;
  std::vector<Operand> elements;
};

struct Statement {
  uint32_t line = 0;
  std::optional<Operand> guard;
  std::string_view opcode;  // with its modifiers
  std::vector<Operand> operands;
};

// A number, or a constant integer expression.
Operand parse_constant(Lexer& lexer);
Operand parse_operand(Lexer& lexer);

}  // namespace emulator
