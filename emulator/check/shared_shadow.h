#pragma once

#include <memory>
#include <memory_resource>
#include <string>
#include <vector>

#include "check/clock.h"
#include "core/options.h"
#include "ptx/program.h"

namespace emulator {

// One instruction's use of shared memory.
struct Access {
  enum class Engine : uint8_t { kThread, kCpAsync, kStAsync, kTma, kWgmma, kTcgen05 };

  Engine engine = Engine::kThread;
  bool writes = false;
  bool strong = false;  // atomic or volatile: two of these never race
  const Instruction* instruction = nullptr;
  uint32_t rank = 0, warp = 0;
  // The access is over for whoever has seen either moment. Asynchronous work sets them when it completes.
  Moment awaited, signalled;
  LaneMask lanes = 0;
  uint32_t lane_bytes = 0;  // at `offsets`; 0 where the lanes share all the bytes
  std::array<uint32_t, kWarpSize> offsets = {};

  bool is_by_mma() const { return engine == Engine::kWgmma || engine == Engine::kTcgen05; }
  bool in_async_proxy() const { return engine == Engine::kTma || is_by_mma(); }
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

  static Mask mask_of(uint32_t first, uint32_t count) { return ~Mask{0} >> (kLineBytes - count) << first; }

  void add(uint32_t offset, uint32_t bytes) {
    while (bytes != 0) {
      const uint32_t line = offset / kLineBytes, first = offset % kLineBytes;
      const uint32_t count = std::min(bytes, kLineBytes - first);
      mask_for(line) |= mask_of(first, count);
      offset += count;
      bytes -= count;
    }
  }
  void clear() { spans_.clear(); }
  const std::vector<Span>& spans() const { return spans_; }

 private:
  Mask& mask_for(uint32_t line) {
    if (spans_.empty() || spans_.back().line != line) spans_.emplace_back().line = line;
    return spans_.back().mask;
  }

  std::vector<Span> spans_;
};

// Remembers the latest accesses to each byte of a block's shared memory, and finds races with them.
class SharedShadow {
 public:
  SharedShadow(uint32_t bytes, uint32_t rank, Checks checks);

  // Throws unless `access` is ordered after all that it conflicts with. `same_value`: a store changes no
  // byte.
  void record(const std::shared_ptr<Access>& access, const Footprint& footprint, const WarpClock& clock,
              bool same_value = false);

 private:
  using Mask = Footprint::Mask;
  struct Entry {
    Mask mask;
    std::shared_ptr<Access> access;
  };
  using Entries = std::pmr::vector<Entry>;

  enum class Gap { kNone, kBarrier, kProxyFence, kWarpBarrier };

  uint32_t Progress::* way_between(const Access& earlier, const Access& later) const;
  // Whether one access follows another wherever they meet. If not, it still may where they do.
  bool follows(const Access& earlier, const Access& later, const WarpClock& clock) const;
  // What is missing between two accesses that meet in `span`.
  Gap gap_between(const Access& earlier, const Access& later, const Footprint::Span& span,
                  const WarpClock& clock) const;
  void check_read(const Access& access, const Footprint::Span& span, const WarpClock& clock);
  void retire_reads(const Access& access, const Footprint::Span& span, const WarpClock& clock);
  static void remember(Entries& entries, const std::shared_ptr<Access>& access, Mask mask);
  void overwrite(Entries& entries, const Access& access, const Footprint::Span& span, const WarpClock& clock,
                 bool tolerated);
  [[noreturn]] void report(const Access& earlier, const Access& later, const Footprint::Span& span,
                           Gap gap) const;

  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::vector<Entries> writes_, reads_;  // by line
  uint32_t rank_;
  bool strict_;
};

}  // namespace emulator
