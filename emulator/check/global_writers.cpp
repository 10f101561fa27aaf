#include "check/global_writers.h"

#include <algorithm>
#include <span>

namespace emulator {

std::optional<uint64_t> GlobalWriters::rival(uint64_t address, uint64_t bytes, uint64_t block) const {
  const uint32_t mark = block + 1;
  const uint64_t end = std::min(address + bytes, highest_);
  for (address = std::max(address, lowest_); address < end;) {
    const uint64_t first = address % kPageBytes, count = std::min(end - address, kPageBytes - first);
    if (const auto page = pages_.find(address / kPageBytes); page != pages_.end()) {
      uint32_t other = 0;
      for (const uint32_t writer : std::span(page->second).subspan(first, count)) {
        other = std::max(other, writer == mark ? 0 : writer);
      }
      if (other != 0) return other - 1;
    }
    address += count;
  }
  return std::nullopt;
}

void GlobalWriters::claim(uint64_t address, uint64_t bytes, uint64_t block) {
  const uint64_t end = address + bytes;
  lowest_ = std::min(lowest_, address);
  highest_ = std::max(highest_, end);
  while (address < end) {
    const uint64_t first = address % kPageBytes, count = std::min(end - address, kPageBytes - first);
    std::fill_n(&pages_[address / kPageBytes][first], count, block + 1);
    address += count;
  }
}

}  // namespace emulator
