#include "machine/warp.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "machine/block.h"
#include "ptx/message.h"

namespace emulator {
namespace {

// A register file can take megabytes, and fresh pages cost more than a short kernel does. It is never
// destroyed, because clients launch even as the process exits.
constexpr size_t kMostSpareFiles = 64;
auto& spare_files = *new std::vector<std::vector<Register>>;

}  // namespace

Warp::Warp(Block& block, uint32_t index)
    : block(block),
      grid(block.grid),
      index(index),
      index_in_cluster(block.rank * grid.warps_per_block + index),
      clock(warp_timeline(index_in_cluster), grid.strict()),
      local_memory(size_t{grid.program.local_bytes} * kWarpSize, kPoison),
      mma_registers(grid.program, grid.options.checks),
      register_limit(block.registers_at_launch()) {
  const uint32_t threads = std::min<uint32_t>(kWarpSize, grid.threads_per_block - index * kWarpSize);
  live_ = kAllLanes >> (kWarpSize - threads);
  strands_.push_back({0, live_, false, nullptr, {}});

  if (!spare_files.empty()) {
    registers_ = std::move(spare_files.back());
    spare_files.pop_back();
  }
  const size_t slots = grid.program.slot_names.size();
  if (registers_.size() < slots) registers_.resize(slots);
  std::memset(registers_.data(), kPoison, slots * sizeof(Register));
  for (const Preset& preset : grid.program.presets) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      registers_[preset.slot][lane] = preset.value + (preset.special ? preset.special(*this, lane) : 0);
    }
  }
}

Warp::~Warp() {
  if (spare_files.size() < kMostSpareFiles) spare_files.push_back(std::move(registers_));
}

LaneMask Warp::lanes_where(Predicate predicate) const {
  const Register& values = registers_[predicate.slot];
  uint64_t lanes = 0;
  for (uint64_t lane = 0; lane < kWarpSize; ++lane) lanes |= (values[lane] & 1) << lane;
  return predicate.negated ? ~lanes : lanes;
}

LaneMask Warp::lanes_like(Slot slot, int lane) const {
  const Register& values = registers_[slot];
  uint64_t lanes = 0;
  for (uint64_t other = 0; other < kWarpSize; ++other)
    lanes |= uint64_t{values[other] == values[lane]} << other;
  return lanes;
}

void Warp::set_predicate(Slot slot, LaneMask lanes, LaneMask values) {
  Register& bits = registers_[slot];
  if (lanes == kAllLanes) {
    for (uint64_t lane = 0; lane < kWarpSize; ++lane) bits[lane] = uint64_t{values} >> lane & 1;
  } else {
    for (const int lane : Lanes{lanes}) bits[lane] = values >> lane & 1;
  }
}

uint64_t Warp::uniform(Slot slot, LaneMask lanes, int bits, const char* what) const {
  const uint64_t mask = ~uint64_t{0} >> (64 - bits);
  const uint64_t value = registers_[slot][*Lanes{lanes}] & mask;
  for (const int lane : Lanes{lanes}) {
    if ((registers_[slot][lane] & mask) != value) {
      fail(Fault::Kind::kIllegalInstruction, "the lanes of the warp disagree on ", what);
    }
  }
  return value;
}

Step Warp::wait(Step step, Explain explain) {
  running_->waits_at = instruction_;
  running_->explain = std::move(explain);
  return step;
}

bool Warp::polls_again(uint64_t address) {
  return std::exchange(polled_addresses_[instruction_], address) == address;
}

std::vector<std::string> Warp::describe_waits() const {
  std::vector<std::string> waits;
  for (const Strand& strand : strands_) {
    const bool is_waiting = strand.resting && strand.waits_at;
    const Instruction& at = is_waiting ? *strand.waits_at : grid.program.instructions[strand.position];
    waits.push_back(concat(strands_.size() > 1 ? concat("lanes ", Hex{strand.lanes}, " ") : "",
                           "at PTX line ", at.line, " `", at.opcode,
                           "`: ", is_waiting ? strand.explain() : "in an endless loop"));
  }
  return waits;
}

void Warp::blame(const Fault& fault, const Instruction& instruction) const {
  if (const auto* located = dynamic_cast<const LocatedFault*>(&fault)) throw *located;
  throw LocatedFault(fault.kind(),
                     concat("PTX line ", instruction.line, " `", instruction.opcode, "`, block ",
                            spell(block.position), ", warp ", index, ": ", fault.what()));
}

std::shared_ptr<Access> Warp::new_access(Access::Engine engine, bool writes, LaneMask lanes) {
  if (!grid.checked()) return nullptr;
  const Moment over = engine == Access::Engine::kThread ? clock.now() : Moment{};
  return std::make_shared<Access>(
      Access{engine, writes, false, instruction_, block.rank, index, over, {}, lanes});
}

bool Warp::has_gathered(const Strand& strand, LaneMask lanes) {
  LaneMask needed = live_;
  if (instruction_->gather == Instruction::Gather::kMembers) {
    needed = 0;
    for (const int lane : Lanes{lanes}) {
      const LaneMask members = registers_[instruction_->members][lane];
      if ((members >> lane & 1) == 0) {
        fail(Fault::Kind::kIllegalInstruction, "lane ", lane, " is not in its member mask ", Hex{members});
      }
      needed |= members & live_;
    }
  }
  if (const LaneMask absent = needed & ~strand.lanes) {
    wait(Step::kBlocked, [absent] { return concat("waits for lanes ", Hex{absent}, " of its own warp"); });
    return false;
  }
  if ((needed & ~lanes) != 0) {
    fail(Fault::Kind::kIllegalInstruction, "the guard turns off lanes ", Hex{needed & ~lanes},
         ", which must take part");
  }
  return true;
}

void Warp::branch(Strand& strand, LaneMask lanes) {
  const std::vector<uint32_t>& targets = instruction_->branch_targets;
  const std::optional<Slot> choice = instruction_->branch_index;
  if (!choice && lanes == strand.lanes) {
    strand.position = targets[0];
    return;
  }
  strand.lanes &= ~lanes;
  while (lanes != 0) {
    const int first = *Lanes{lanes};
    const uint32_t chosen = choice ? registers_[*choice][first] : 0;
    if (chosen >= targets.size()) {
      fail(Fault::Kind::kIllegalInstruction, "the index is ", chosen, ", and there are ", targets.size(),
           " targets");
    }
    const LaneMask alike = choice ? lanes & lanes_like(*choice, first) : lanes;
    strands_.push_back({targets[chosen], alike, false, nullptr, {}});
    lanes &= ~alike;
  }
}

void Warp::exit_lanes(LaneMask lanes) {
  live_ &= ~lanes;
  ++grid.events;
  if (live_ == 0) block.on_exit(*this);
}

void Warp::step(Strand& strand) {
  running_ = &strand;
  const Instruction& instruction = *(instruction_ = &grid.program.instructions[strand.position]);
  const LaneMask lanes = instruction.guard ? strand.lanes & lanes_where(*instruction.guard) : strand.lanes;

  Step next = Step::kNext;
  if (lanes != 0 && instruction.gather != Instruction::Gather::kNone && !has_gathered(strand, lanes)) {
    next = Step::kBlocked;
  } else if (lanes != 0) {
    if (!instruction.mma_registers.empty() && mma_registers.touch(instruction)) mmas.drain();
    next = instruction.execute(*this, lanes);
  }

  strand.resting = next == Step::kBlocked || next == Step::kYield;
  if (next == Step::kBlocked) return;
  ++grid.counters.warp_instructions;
  ++strand.position;
  if (next == Step::kExit) {
    strand.lanes &= ~lanes;
    exit_lanes(lanes);
  } else if (next == Step::kBranch) {
    branch(strand, lanes);
  }
}

void Warp::merge_strands() {
  std::ranges::sort(strands_, {}, &Strand::position);
  for (size_t i = 1; i < strands_.size(); ++i) {
    Strand &kept = strands_[i], &merged = strands_[i - 1];
    if (kept.position != merged.position) continue;
    kept.lanes |= std::exchange(merged.lanes, 0);
    kept.resting = false;
  }
  std::erase_if(strands_, [](const Strand& strand) { return strand.lanes == 0; });
}

bool Warp::run(uint32_t budget) {
  // Strands rest until none can run, so that a short budget cannot starve the later ones.
  if (std::ranges::all_of(strands_, &Strand::resting)) {
    for (Strand& strand : strands_) strand.resting = false;
  }
  try {
    for (; budget != 0; --budget) {
      const auto strand = std::ranges::find(strands_, false, &Strand::resting);
      if (strand == strands_.end()) return false;
      step(*strand);
      if (strands_.size() > 1 || live_ == 0) merge_strands();
    }
  } catch (const Fault& fault) {
    blame(fault, *instruction_);
  }
  return !std::ranges::all_of(strands_, &Strand::resting);
}

}  // namespace emulator
