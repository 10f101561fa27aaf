#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "ptx/declaration.h"
#include "ptx/program.h"
#include "ptx/type.h"

namespace emulator {

// What a module declares outside its kernels.
struct ModuleScope {
  Target target;
  std::map<std::string_view, Declaration> shared;
  std::map<std::string_view, std::shared_ptr<Variable>> variables;
};

struct Symbol {
  Slot slot = 0;
  int bits = 64;
  bool writable = false;
  std::optional<Space> space;  // where a variable lives; its slot holds its address
};

// The names of one kernel, in nested scopes. Hands out slots, and lays out shared and local memory.
class Symbols {
 public:
  Symbols(const ModuleScope& module, Program& program);

  const Target& target() const { return module_.target; }

  void open_scope();
  void close_scope() { current_ = scopes_[current_].parent; }
  bool in_body() const { return current_ != 0; }

  // Each returns false if the scope has that name already. `count` declares name0 up to name<count-1>.
  bool declare_register(std::string_view name, const Type& type, std::optional<uint32_t> count);
  bool declare_parameter(std::string_view name, uint32_t offset);
  bool declare_shared(const Declaration& declaration);
  bool declare_local(const Declaration& declaration);
  bool declare_label(std::string_view name);
  bool declare_branch_targets(std::string_view name, std::vector<std::string_view> labels);

  std::optional<Symbol> find(std::string_view name);
  Slot constant(uint64_t value);

  // The next instruction branches to `label`, which may come later.
  void branch_to(std::string_view label, uint32_t line);
  // It branches to one of the labels of a `.branchtargets` list, which must have come before.
  void branch_to_one_of(std::string_view list, uint32_t line);
  // Notes the registers that the next instruction names, and whether it is a wgmma.
  void record_registers(std::vector<Slot> registers, bool by_mma);

  // Resolves branches and places dynamic shared memory. Returns the bytes of static shared memory.
  uint32_t finish();

 private:
  struct RegisterRange {
    int bits;
    uint32_t count;
  };
  struct Scope {
    size_t parent = 0;
    std::map<std::string_view, Symbol> symbols;
    std::map<std::string_view, RegisterRange> ranges;
    std::map<std::string_view, uint32_t> labels;
  };
  struct Branch {
    size_t instruction, scope;
    std::string_view label;
    uint32_t line;
  };

  Slot new_slot(std::string_view name);
  Symbol new_register(std::string_view name, int bits);
  Slot preset(std::string_view name, uint64_t value, SpecialRegister special = nullptr);
  Symbol place_shared(const Declaration& declaration);
  std::optional<Symbol> find_in(Scope& scope, std::string_view name);
  std::optional<Symbol> find_outside(std::string_view name);
  void resolve(const Branch& branch);

  const ModuleScope& module_;
  Program& program_;
  std::vector<Scope> scopes_{1};
  size_t current_ = 0;
  std::map<uint64_t, Slot> constants_;
  std::vector<Branch> branches_;
  std::map<std::string_view, std::vector<std::string_view>> branch_targets_;
  std::vector<bool> used_by_mma_;
  std::map<size_t, std::vector<Slot>> registers_by_instruction_;
  uint64_t shared_end_ = 0;
  uint32_t dynamic_alignment_ = 16;
};

}  // namespace emulator
