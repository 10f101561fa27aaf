#pragma once

#include <cstdint>
#include <sstream>
#include <string>

#include "core/fault.h"

namespace emulator {

struct Hex {
  uint64_t value;
};

inline std::ostream& operator<<(std::ostream& out, Hex hex) {
  return out << "0x" << std::hex << hex.value << std::dec;
}

template <class... Parts>
[[gnu::cold]] std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
[[noreturn, gnu::cold]] void fail(Fault::Kind kind, const Parts&... parts) {
  throw Fault(kind, concat(parts...));
}

template <class... Parts>
[[noreturn]] void invalid_ptx(uint32_t line, const Parts&... parts) {
  fail(Fault::Kind::kInvalidPtx, "PTX line ", line, ": ", parts...);
}

}  // namespace emulator
