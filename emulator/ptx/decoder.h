#pragma once

#include <initializer_list>
#include <type_traits>
#include <utility>

#include "ptx/statement.h"
#include "ptx/symbols.h"

namespace emulator {

struct Address {
  Space space = Space::kGeneric;
  Slot base = 0;
  uint64_t base_mask = 0;  // a 32-bit register holds anything in its upper half
  uint64_t offset = 0;
};

// Turns one statement into instructions. An instruction family takes the modifiers and operands that it
// knows; whatever it leaves is an error.
class Decoder {
 public:
  using Names = std::initializer_list<std::string_view>;

  Decoder(const Statement& statement, Symbols& symbols, Program& program);

  std::string_view mnemonic() const { return mnemonic_; }
  const Target& target() const { return symbols_.target(); }
  void require_sm(int sm) const;
  void finish() const;

  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    invalid_ptx(statement_.line, "`", statement_.opcode, "`: ", parts...);
  }

  // Modifiers, in any order.
  bool has(std::string_view modifier) const;
  bool accept(std::string_view modifier) { return !accept_any({modifier}).empty(); }
  std::string_view accept_any(Names modifiers);  // empty if there is none
  std::string_view expect_any(Names modifiers);
  void expect(std::string_view modifier) { expect_any({modifier}); }
  std::string_view expect_prefix(std::string_view prefix);  // returns what follows the prefix
  Type type(Names allowed);                                 // takes the first type that remains
  std::optional<Type> peek_type() const;
  Space space();

  // Operands, from left to right.
  size_t operands_left() const { return statement_.operands.size() - next_operand_; }
  const Operand& peek() const;
  const Operand& take();
  Slot source(const Type& type) { return source(take(), type); }
  Slot destination(const Type& type) { return destination(take(), type); }
  std::pair<Slot, uint64_t> source_and_offset(const Type& type);  // `a` or `variable+8`
  Predicate predicate();
  bool next_is_predicate();
  std::pair<Slot, Slot> destination_and_predicate(const Type& type);  // `d` or `d|p`
  std::vector<Slot> sources(const Type& type, size_t count);          // `{a, b}`, or one bare operand
  std::vector<Slot> destinations(const Type& type, size_t count);
  int64_t immediate(int64_t least, int64_t most);
  Address address(Space space);
  std::pair<Address, std::vector<Slot>> tensor_address(size_t rank);  // `[map, {x, y}]`
  void branch_target();
  void indexed_branch_targets();  // `index, list`
  Slot constant(uint64_t value) { return symbols_.constant(value); }

  // How the emitted instructions behave.
  void gather(Instruction::Gather gather) { prototype_.gather = gather; }
  void expect_sync_aligned();
  Slot gather_members();  // takes the `membermask` operand
  void mark_as_copy() { prototype_.is_copy = true; }
  void mark_as_mma(const std::vector<Slot>& registers);

  // `body(warp, lanes)` returns a Step, or nothing for kNext.
  template <class Body>
  void emit(Body body) {
    if constexpr (std::is_void_v<std::invoke_result_t<Body, Warp&, LaneMask>>) {
      append([body](Warp& warp, LaneMask lanes) {
        body(warp, lanes);
        return Step::kNext;
      });
    } else {
      append(std::move(body));
    }
  }
  void emit_nothing();  // for hints that change no result
  Execute& last_emitted() { return program_.instructions.back().execute; }

 private:
  std::string_view label();
  Symbol look_up(const Operand& operand);
  Symbol look_up_register(const Operand& operand, const Type& type);
  Slot literal(const Operand& operand, const Type& type);
  Slot source(const Operand& operand, const Type& type);
  Slot destination(const Operand& operand, const Type& type);
  Predicate predicate(const Operand& operand);
  Address address(const Operand& base, Space space);
  std::vector<Operand> elements(const Operand& operand, size_t count) const;
  void append(Execute execute);

  const Statement& statement_;
  Symbols& symbols_;
  Program& program_;
  std::string_view mnemonic_;
  std::vector<std::string_view> modifiers_;
  size_t next_operand_ = 0;
  std::vector<Slot> registers_;
  Instruction prototype_;
};

}  // namespace emulator
