#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/global_memory.h"

namespace emulator {

class Warp;

constexpr int kWarpSize = 32;
using LaneMask = uint32_t;
constexpr LaneMask kAllLanes = ~LaneMask{0};

// Iterates over the lanes of a mask: `for (int lane : Lanes{mask})`.
struct Lanes {
  LaneMask mask;

  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  int operator*() const { return std::countr_zero(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator==(const Lanes&) const = default;
};

// Every operand is a slot of the warp's register file: constants and special registers too.
using Slot = uint32_t;
constexpr Slot kSink = 0;  // `_`, and results that an instruction was not asked for
constexpr Slot kCarry = 1;
using Register = std::array<uint64_t, kWarpSize>;

struct Predicate {
  Slot slot = 0;
  bool negated = false;
};

// What the lanes that ran an instruction do next.
enum class Step {
  kNext,
  kYield,    // go on, but they are polling: let others run first
  kBlocked,  // try the same instruction again later
  kBranch,
  kExit,
};

using Execute = std::function<Step(Warp&, LaneMask)>;

struct Instruction {
  // The lanes that must reach the instruction before any runs it.
  enum class Gather { kNone, kMembers, kWarp };

  Execute execute;
  std::optional<Predicate> guard;
  Gather gather = Gather::kNone;
  Slot members = 0;
  std::vector<uint32_t> branch_targets;
  std::optional<Slot> branch_index;  // chooses among them for each lane; without it there is one
  std::vector<Slot> mma_registers;   // those of its registers that some wgmma also uses
  bool is_copy = false;              // a plain `mov`, which ptxas may turn into nothing
  uint32_t line = 0;
  std::string opcode;
};

using SpecialRegister = uint64_t (*)(const Warp&, int lane);

// A slot that is filled when a warp starts, with `value` plus the special register, if any.
struct Preset {
  Slot slot;
  uint64_t value;
  SpecialRegister special;
};

// A module's `.global` or `.const` variable.
struct Variable {
  std::vector<uint8_t> storage;
  Allocation extent;
};

// As in `.target sm_90a`.
struct Target {
  int sm = 0;
  char suffix = 0;  // 'a', 'f' or none

  std::string name() const { return "sm_" + std::to_string(sm) + std::string(suffix != 0, suffix); }
};

struct Program {
  std::vector<Instruction> instructions;
  std::vector<Preset> presets;
  std::vector<std::string> slot_names;
  std::vector<std::shared_ptr<Variable>> variables;
  uint32_t shared_begin = 0;  // the system reserves what lies below
  uint32_t dynamic_shared_begin = 0;
  uint32_t local_bytes = 0;
  uint32_t max_registers = 0;  // `.maxnreg`
};

}  // namespace emulator
