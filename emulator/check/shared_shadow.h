#pragma once

#include <memory>
#include <string>
#include <vector>

#include "check/clock.h"
#include "core/options.h"
#include "ptx/program.h"

namespace emulator {

// One instruction's use of shared memory.
struct Access {
  enum class Engine : uint8_t { kThread, kCpAsync, kStAsync, kTma, kWgmma };

  Engine engine = Engine::kThread;
  bool writes = false;
  bool strong = false;  // atomic or volatile: two of these never race
  const Instruction* instruction = nullptr;
  uint32_t rank = 0, warp = 0;
  // The access is over for whoever has seen either moment. Asynchronous work sets them when it completes.
  Moment awaited, signalled;

  bool in_async_proxy() const { return engine == Engine::kTma || engine == Engine::kWgmma; }
  bool is_over_for(const Clock& clock, uint32_t Progress::* way = &Progress::visible) const {
    return clock.covers(awaited, way) || clock.covers(signalled, way);
  }
  std::string describe() const;
};

// A set of bytes of shared memory, as masks over 128-byte lines.
class Footprint {
 public:
  static constexpr uint32_t kLineBytes = 128;
  using Mask = unsigned __int128;
  struct Span {
    Mask mask;
    uint32_t line;
  };

  void add(uint32_t offset, uint32_t bytes) {
    while (bytes != 0) {
      const uint32_t line = offset / kLineBytes, first = offset % kLineBytes;
      const uint32_t count = std::min(bytes, kLineBytes - first);
      if (spans_.empty() || spans_.back().line != line) spans_.push_back({0, line});
      spans_.back().mask |= ~Mask{0} >> (kLineBytes - count) << first;
      offset += count;
      bytes -= count;
    }
  }
  void clear() { spans_.clear(); }
  const std::vector<Span>& spans() const { return spans_; }

 private:
  std::vector<Span> spans_;
};

// Remembers the latest accesses to each byte of a block's shared memory, and finds races with them.
class SharedShadow {
 public:
  SharedShadow(uint32_t bytes, uint32_t rank, Checks checks);

  // Throws unless `access` is ordered after all that it conflicts with. `same_value`: a store changes no
  // byte.
  void record(const std::shared_ptr<Access>& access, const Footprint& footprint, const Clock& clock,
              bool same_value = false);

 private:
  using Mask = Footprint::Mask;
  struct Entry {
    Mask mask;
    std::shared_ptr<Access> access;
  };
  struct Line {
    std::vector<Entry> writes, reads;
  };

  bool is_ordered(const Access& earlier, const Access& later, const Clock& clock) const;
  void check_read(const Access& access, Footprint::Span span, const Clock& clock);
  void retire_reads(const Access& access, Footprint::Span span, const Clock& clock);
  void overwrite(std::vector<Entry>& entries, const Access& access, Footprint::Span span, const Clock& clock,
                 bool tolerated);
  [[noreturn]] void report(const Access& earlier, const Access& later, Footprint::Span span,
                           const Clock& clock) const;

  std::vector<Line> lines_;
  uint32_t rank_;
  bool strict_;
};

}  // namespace emulator
