#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "check/clock.h"
#include "check/mma_registers.h"
#include "check/tensor_shadow.h"
#include "core/fault.h"
#include "machine/async_groups.h"
#include "machine/grid.h"
#include "ptx/program.h"

namespace emulator {

class Block;
class NamedBarrier;

constexpr uint32_t kWarpsPerWarpgroup = 4;

// 32 threads. Lanes that branch apart run as separate strands, the earliest in the program first, and
// merge again when they reach the same instruction.
class Warp {
 public:
  using Explain = std::function<std::string()>;

  Warp(Block& block, uint32_t index);
  Warp(const Warp&) = delete;
  ~Warp();

  // Runs at most `budget` instructions. Returns whether it could have gone on.
  bool run(uint32_t budget);
  LaneMask live_lanes() const { return live_; }
  const Instruction& instruction() const { return *instruction_; }

  Register& operator[](Slot slot) { return registers_[slot]; }
  LaneMask lanes_where(Predicate predicate) const;
  LaneMask lanes_like(Slot slot, int lane) const;  // those that hold the same value as `lane`
  void set_predicate(Slot slot, LaneMask lanes, LaneMask values);
  // The value that the lanes must agree on.
  uint64_t uniform(Slot slot, LaneMask lanes, int bits, const char* what) const;

  // For instructions that wait or poll: says what for, should it come to a deadlock.
  Step wait(Step step, Explain explain);
  // Whether the current instruction looked at this address the last time too.
  bool polls_again(uint64_t address);
  std::vector<std::string> describe_waits() const;
  // Names this warp and the instruction in a fault.
  [[noreturn]] void blame(const Fault& fault, const Instruction& instruction) const;

  // Null when nothing is checked.
  std::shared_ptr<Access> new_access(Access::Engine engine, bool writes, LaneMask lanes);

  Block& block;
  Grid& grid;
  const uint32_t index, index_in_cluster;
  WarpClock clock;
  std::vector<uint8_t> local_memory;
  CopyGroups async_copies, bulk_stores;
  MmaGroups mmas;
  MmaRegisters mma_registers;
  TensorOrder tensor_order;
  std::optional<int> mma_issuer;  // the lane that issues tcgen05.mma
  uint32_t register_limit;
  bool is_at_barrier = false;                      // from its arrival until it moves on
  const NamedBarrier* waits_at_barrier = nullptr;  // until that barrier completes
  uint32_t barrier_votes = 0, barrier_voters = 0;
  uint32_t cluster_arrivals = 0, cluster_waits = 0;

 private:
  struct Strand {
    uint32_t position;
    LaneMask lanes;
    bool resting = false;  // for the rest of this turn
    const Instruction* waits_at = nullptr;
    Explain explain;
  };

  bool has_gathered(const Strand& strand, LaneMask lanes);
  void step(Strand& strand);
  void branch(Strand& strand, LaneMask lanes);
  void exit_lanes(LaneMask lanes);
  void merge_strands();

  std::vector<Register> registers_;
  std::vector<Strand> strands_;  // by position
  LaneMask live_;
  Strand* running_ = nullptr;
  const Instruction* instruction_ = nullptr;
  std::map<const Instruction*, uint64_t> polled_addresses_;
};

// A fault whose message already says where it happened.
struct LocatedFault : Fault {
  using Fault::Fault;
};

}  // namespace emulator
