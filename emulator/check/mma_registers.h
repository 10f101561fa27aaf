#pragma once

#include <vector>

#include "core/options.h"
#include "ptx/program.h"

namespace emulator {

// Checks that a warp hands its registers to wgmma with a fence, and takes them back with a wait.
class MmaRegisters {
 public:
  MmaRegisters(const Program& program, Checks checks) : program_(program), checks_(checks) {}

  void fence() { ++fences_; }
  // A wgmma of `group` takes these registers. `columns` is its N for accumulators, and 0 for fragments of A.
  void lend(const std::vector<Slot>& registers, const Instruction& mma, uint32_t group, uint32_t columns);
  void retire(uint32_t groups) { retired_groups_ = std::max(retired_groups_, groups); }
  // Any other instruction. Returns whether it was let off for copying a register that is in flight.
  bool touch(const Instruction& instruction);

 private:
  struct State {
    const Instruction *mma = nullptr, *toucher = nullptr;
    uint32_t group = 0, columns = 0, fences_when_lent = 0, fences_when_touched = 0;
  };

  State& state_of(Slot slot);
  bool in_flight(const State& state) const { return state.mma && state.group >= retired_groups_; }

  const Program& program_;
  Checks checks_;
  std::vector<State> states_;
  uint32_t fences_ = 0, retired_groups_ = 0;
};

}  // namespace emulator
