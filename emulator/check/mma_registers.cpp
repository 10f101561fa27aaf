#include "check/mma_registers.h"

#include "ptx/message.h"

namespace emulator {

MmaRegisters::State& MmaRegisters::state_of(Slot slot) {
  states_.resize(program_.slot_names.size());
  return states_[slot];
}

void MmaRegisters::lend(const std::vector<Slot>& registers, const Instruction& mma, uint32_t group,
                        uint32_t columns) {
  const bool checked = checks_ != Checks::kOff;
  if (checked && fences_ == 0) {
    fail(Fault::Kind::kSynchronisation, "missing wgmma.fence before the warp's first wgmma");
  }
  for (const Slot slot : registers) {
    State& state = state_of(slot);
    if (checked && state.toucher && state.fences_when_touched == fences_) {
      fail(Fault::Kind::kSynchronisation, "missing wgmma.fence: `", state.toucher->opcode, "` (PTX line ",
           state.toucher->line, ") touched ", program_.slot_names[slot], " after the last one");
    }
    if (checked && state.mma && state.columns != columns && state.fences_when_lent == fences_) {
      fail(Fault::Kind::kSynchronisation, "missing wgmma.fence: the wgmma at PTX line ", state.mma->line,
           " used ", program_.slot_names[slot], " in another shape");
    }
    state.mma = &mma;
    state.group = group;
    state.columns = columns;
    state.fences_when_lent = fences_;
  }
}

bool MmaRegisters::touch(const Instruction& instruction) {
  // Compilers copy inline assembly's operands around, and count on ptxas to merge the registers again.
  const bool excused = checks_ == Checks::kOff || (checks_ == Checks::kLenient && instruction.is_copy);
  bool any_in_flight = false;
  for (const Slot slot : instruction.mma_registers) {
    State& state = state_of(slot);
    any_in_flight |= in_flight(state);
    if (excused) continue;
    if (any_in_flight) {
      fail(Fault::Kind::kSynchronisation, "missing wgmma.wait_group: ", program_.slot_names[slot],
           " is touched while the wgmma at PTX line ", state.mma->line, " is in flight");
    }
    state.toucher = &instruction;
    state.fences_when_touched = fences_;
  }
  return any_in_flight && instruction.is_copy;
}

}  // namespace emulator
