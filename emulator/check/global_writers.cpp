#include "check/global_writers.h"

#include <algorithm>
#include <span>

namespace emulator {

std::optional<uint64_t> GlobalWriters::claim(uint64_t address, uint64_t bytes, uint64_t block) {
  const uint32_t mark = block + 1;
  std::optional<uint64_t> rival;
  while (bytes != 0) {
    const uint64_t first = address % kPageBytes, count = std::min(bytes, kPageBytes - first);
    for (uint32_t& writer : std::span(pages_[address / kPageBytes]).subspan(first, count)) {
      if (writer != 0 && writer != mark) rival = writer - 1;
      writer = mark;
    }
    address += count;
    bytes -= count;
  }
  return rival;
}

}  // namespace emulator
