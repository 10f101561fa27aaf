#include "ptx/symbols.h"

#include <charconv>

#include "machine/special_registers.h"

namespace emulator {
namespace {

constexpr uint32_t kReservedSharedBytes = 1024;  // from sm_90 on
constexpr uint32_t kMaxSharedBytes = 1 << 20, kMaxLocalBytes = 512 << 10;

}  // namespace

Symbols::Symbols(const ModuleScope& module, Program& program) : module_(module), program_(program) {
  shared_end_ = program.shared_begin = module.target.sm >= 90 ? kReservedSharedBytes : 0;
  for (const char* name : {"_", "the carry flag"}) new_slot(name);  // kSink and kCarry
}

void Symbols::open_scope() {
  scopes_.emplace_back().parent = current_;
  current_ = scopes_.size() - 1;
}

Slot Symbols::new_slot(std::string_view name) {
  program_.slot_names.emplace_back(name);
  used_by_mma_.push_back(false);
  return program_.slot_names.size() - 1;
}

// The upper half of a 128-bit register is the next slot.
Symbol Symbols::new_register(std::string_view name, int bits) {
  const Slot slot = new_slot(name);
  if (bits == 128) new_slot(name);
  return {slot, bits, true, {}};
}

Slot Symbols::preset(std::string_view name, uint64_t value, SpecialRegister special) {
  return program_.presets.emplace_back(Preset{new_slot(name), value, special}).slot;
}

Slot Symbols::constant(uint64_t value) {
  const auto [entry, is_new] = constants_.try_emplace(value);
  if (is_new) entry->second = preset("a constant", value);
  return entry->second;
}

bool Symbols::declare_register(std::string_view name, const Type& type, std::optional<uint32_t> count) {
  Scope& scope = scopes_[current_];
  if (count) return scope.ranges.emplace(name, RegisterRange{type.bits, *count}).second;
  return scope.symbols.emplace(name, new_register(name, type.bits)).second;
}

bool Symbols::declare_parameter(std::string_view name, uint32_t offset) {
  return scopes_[current_].symbols.emplace(name, Symbol{constant(offset), 64, false, Space::kParam}).second;
}

Symbol Symbols::place_shared(const Declaration& declaration) {
  if (declaration.unsized) {
    dynamic_alignment_ = std::max(dynamic_alignment_, declaration.alignment);
    return {preset(declaration.name, 0, dynamic_shared_address), 64, false, Space::kShared};
  }
  const uint64_t offset = round_up(shared_end_, declaration.alignment);
  shared_end_ = offset + declaration.bytes;
  if (shared_end_ > kMaxSharedBytes) {
    fail(Fault::Kind::kInvalidPtx, declaration.name, " does not fit in shared memory");
  }
  return {preset(declaration.name, offset, shared_window_address), 64, false, Space::kShared};
}

bool Symbols::declare_shared(const Declaration& declaration) {
  return scopes_[current_].symbols.emplace(declaration.name, place_shared(declaration)).second;
}

bool Symbols::declare_local(const Declaration& declaration) {
  const uint32_t offset = round_up(program_.local_bytes, declaration.alignment);
  program_.local_bytes = offset + declaration.bytes;
  if (program_.local_bytes > kMaxLocalBytes) {
    fail(Fault::Kind::kInvalidPtx, declaration.name, " does not fit in local memory");
  }
  const Symbol symbol{constant(offset), 64, false, Space::kLocal};
  return scopes_[current_].symbols.emplace(declaration.name, symbol).second;
}

bool Symbols::declare_label(std::string_view name) {
  return scopes_[current_].labels.emplace(name, program_.instructions.size()).second;
}

bool Symbols::declare_branch_targets(std::string_view name, std::vector<std::string_view> labels) {
  return branch_targets_.emplace(name, std::move(labels)).second;
}

// Compilers declare thousands of registers that they never use, so those of a range get a slot on first use.
std::optional<Symbol> Symbols::find_in(Scope& scope, std::string_view name) {
  if (const auto known = scope.symbols.find(name); known != scope.symbols.end()) return known->second;
  for (size_t stem = name.find_last_not_of("0123456789") + 1; stem < name.size(); ++stem) {
    const auto range = scope.ranges.find(name.substr(0, stem));
    uint32_t index = 0;
    if (range == scope.ranges.end() || (name[stem] == '0' && stem + 1 < name.size())) continue;
    if (std::from_chars(name.begin() + stem, name.end(), index).ec != std::errc()) continue;
    if (index < range->second.count) {
      return scope.symbols[name] = new_register(name, range->second.bits);
    }
  }
  return std::nullopt;
}

std::optional<Symbol> Symbols::find_outside(std::string_view name) {
  if (const auto shared = module_.shared.find(name); shared != module_.shared.end()) {
    return place_shared(shared->second);
  }
  if (const auto variable = module_.variables.find(name); variable != module_.variables.end()) {
    program_.variables.push_back(variable->second);
    return Symbol{constant(variable->second->extent.base), 64, false, Space::kGlobal};
  }
  if (const SpecialRegister special = find_special_register(name, target())) {
    return Symbol{preset(name, 0, special), 32, false, {}};
  }
  return std::nullopt;
}

std::optional<Symbol> Symbols::find(std::string_view name) {
  for (size_t scope = current_;; scope = scopes_[scope].parent) {
    if (const auto symbol = find_in(scopes_[scope], name)) return symbol;
    if (scope == 0) break;
  }
  const auto symbol = find_outside(name);
  if (symbol) scopes_[0].symbols[name] = *symbol;
  return symbol;
}

void Symbols::branch_to(std::string_view label, uint32_t line) {
  branches_.push_back({program_.instructions.size(), current_, label, line});
}

void Symbols::branch_to_one_of(std::string_view list, uint32_t line) {
  if (!branch_targets_.contains(list)) invalid_ptx(line, list, " is not a .branchtargets list");
  for (const std::string_view label : branch_targets_[list]) branch_to(label, line);
}

void Symbols::record_registers(std::vector<Slot> registers, bool by_mma) {
  if (!by_mma) {
    registers_by_instruction_[program_.instructions.size()] = std::move(registers);
    return;
  }
  for (const Slot slot : registers) used_by_mma_[slot] = true;
}

void Symbols::resolve(const Branch& branch) {
  for (size_t scope = branch.scope; scope != 0; scope = scopes_[scope].parent) {
    if (const auto label = scopes_[scope].labels.find(branch.label); label != scopes_[scope].labels.end()) {
      program_.instructions[branch.instruction].branch_targets.push_back(label->second);
      return;
    }
  }
  invalid_ptx(branch.line, "unknown label ", branch.label);
}

uint32_t Symbols::finish() {
  for (const Branch& branch : branches_) resolve(branch);
  for (auto& [instruction, registers] : registers_by_instruction_) {
    std::erase_if(registers, [&](Slot slot) { return !used_by_mma_[slot]; });
    program_.instructions[instruction].mma_registers = registers;
  }
  program_.dynamic_shared_begin = round_up(shared_end_, dynamic_alignment_);
  return shared_end_ - program_.shared_begin;
}

}  // namespace emulator
