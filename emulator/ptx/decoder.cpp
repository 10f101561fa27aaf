#include "ptx/decoder.h"

#include <algorithm>

namespace emulator {
namespace {

using Kind = Operand::Kind;

bool contains(Decoder::Names names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::string spell(Decoder::Names names) {
  std::string text;
  for (const std::string_view name : names) text += concat(text.empty() ? "." : " or .", name);
  return text;
}

}  // namespace

Decoder::Decoder(const Statement& statement, Symbols& symbols, Program& program)
    : statement_(statement), symbols_(symbols), program_(program) {
  const std::string_view opcode = statement.opcode;
  size_t dot = opcode.find('.');
  mnemonic_ = opcode.substr(0, dot);
  while (dot != opcode.npos) {
    const size_t begin = dot + 1;
    dot = opcode.find('.', begin);
    modifiers_.push_back(opcode.substr(begin, dot - begin));
  }
  prototype_.line = statement.line;
  prototype_.opcode = opcode;
  if (statement.guard) prototype_.guard = predicate(*statement.guard);
}

void Decoder::require_sm(int sm) const {
  if (target().sm < sm) reject("needs sm_", sm, " or later, but the target is ", target().name());
}

void Decoder::finish() const {
  if (!modifiers_.empty()) reject("unknown modifier .", modifiers_.front());
  if (operands_left() != 0) {
    reject("too many operands: it has ", statement_.operands.size(), " and takes ", next_operand_);
  }
}

bool Decoder::has(std::string_view modifier) const {
  return std::ranges::find(modifiers_, modifier) != modifiers_.end();
}

std::string_view Decoder::accept_any(Names modifiers) {
  const auto found = std::ranges::find_if(modifiers_, [&](auto name) { return contains(modifiers, name); });
  if (found == modifiers_.end()) return {};
  const std::string_view modifier = *found;
  modifiers_.erase(found);
  return modifier;
}

std::string_view Decoder::expect_any(Names modifiers) {
  const std::string_view modifier = accept_any(modifiers);
  if (modifier.empty()) reject("expected the modifier ", spell(modifiers));
  return modifier;
}

std::string_view Decoder::expect_prefix(std::string_view prefix) {
  const auto found = std::ranges::find_if(modifiers_, [&](auto name) { return name.starts_with(prefix); });
  if (found == modifiers_.end()) reject("expected a modifier that starts with .", prefix);
  return accept_any({*found}).substr(prefix.size());
}

std::optional<Type> Decoder::peek_type() const {
  for (const std::string_view modifier : modifiers_) {
    if (const auto type = Type::named(modifier)) return type;
  }
  return std::nullopt;
}

Type Decoder::type(Names allowed) {
  const auto type = peek_type();
  if (!type || !contains(allowed, type->name)) reject("expected the type ", spell(allowed));
  accept(type->name);
  return *type;
}

Space Decoder::space() {
  const std::string_view name = accept_any(
      {"global", "const", "shared", "shared::cta", "shared::cluster", "local", "param", "param::entry"});
  if (name.empty()) return Space::kGeneric;
  if (name == "global" || name == "const") return Space::kGlobal;
  if (name == "local") return Space::kLocal;
  if (name.starts_with("param")) return Space::kParam;
  if (name != "shared::cluster") return Space::kShared;
  require_sm(90);
  return Space::kSharedCluster;
}

const Operand& Decoder::peek() const {
  if (operands_left() == 0) reject("too few operands");
  return statement_.operands[next_operand_];
}

const Operand& Decoder::take() {
  const Operand& operand = peek();
  ++next_operand_;
  return operand;
}

Symbol Decoder::look_up(const Operand& operand) {
  if (operand.kind != Kind::kName) reject("operand ", next_operand_, " should be a register");
  const auto symbol = symbols_.find(operand.name);
  if (!symbol) reject("unknown name ", operand.name);
  if (symbol->writable) registers_.push_back(symbol->slot);
  return *symbol;
}

Symbol Decoder::look_up_register(const Operand& operand, const Type& type) {
  const Symbol symbol = look_up(operand);
  if (operand.value != 0) reject(operand.name, " takes no offset here");
  if (symbol.bits < type.bits || (symbol.bits == 1) != type.is_predicate()) {
    reject(operand.name, " cannot hold a .", type.name);
  }
  return symbol;
}

Slot Decoder::literal(const Operand& operand, const Type& type) {
  if (type.bits > 64) reject("a .", type.name, " cannot be a constant");
  if (operand.kind == Kind::kInteger) {
    if (type.is_float() && operand.value != 0) reject("an integer stands where a .", type.name, " belongs");
    return constant(type.is_predicate() ? operand.value != 0 : operand.value);
  }
  const FloatFormat& written = operand.kind == Kind::kFloat32 ? kF32 : kF64;
  if (type.bits == written.bits && type.elements() == 1) return constant(operand.value);
  if (type.bits < 32 || type.elements() != 1) {
    reject("a floating-point constant stands where a .", type.name, " belongs");
  }
  return constant((type.bits == 32 ? kF32 : kF64).encode(written.decode(operand.value)));
}

Slot Decoder::source(const Operand& operand, const Type& type) {
  if (operand.kind == Kind::kInteger || operand.kind == Kind::kFloat32 || operand.kind == Kind::kFloat64) {
    return literal(operand, type);
  }
  if (operand.negated) reject(operand.name, " cannot be negated here");
  return look_up_register(operand, type).slot;
}

Slot Decoder::destination(const Operand& operand, const Type& type) {
  if (operand.name == "_") return kSink;
  const Symbol symbol = look_up_register(operand, type);
  if (!symbol.writable || operand.negated) reject(operand.name, " cannot be written");
  return symbol.slot;
}

std::pair<Slot, uint64_t> Decoder::source_and_offset(const Type& type) {
  Operand operand = take();
  const uint64_t offset = operand.kind == Kind::kName ? std::exchange(operand.value, 0) : 0;
  return {source(operand, type), offset};
}

Predicate Decoder::predicate(const Operand& operand) {
  if (operand.kind == Kind::kInteger) return {literal(operand, kPredicate), false};
  return {look_up_register(operand, kPredicate).slot, operand.negated};
}

Predicate Decoder::predicate() { return predicate(take()); }

bool Decoder::next_is_predicate() { return peek().kind == Kind::kName && look_up(peek()).bits == 1; }

std::pair<Slot, Slot> Decoder::destination_and_predicate(const Type& type) {
  const Operand& operand = take();
  if (operand.kind != Kind::kPair) return {destination(operand, type), kSink};
  return {destination(operand.elements[0], type), destination(operand.elements[1], kPredicate)};
}

std::vector<Operand> Decoder::elements(const Operand& operand, size_t count) const {
  const std::vector<Operand> found = operand.kind == Kind::kVector ? operand.elements : std::vector{operand};
  if (found.size() != count) {
    reject("operand ", next_operand_, " has ", found.size(), " elements and needs ", count);
  }
  return found;
}

std::vector<Slot> Decoder::sources(const Type& type, size_t count) {
  std::vector<Slot> slots;
  for (const Operand& element : elements(take(), count)) slots.push_back(source(element, type));
  return slots;
}

std::vector<Slot> Decoder::destinations(const Type& type, size_t count) {
  std::vector<Slot> slots;
  for (const Operand& element : elements(take(), count)) slots.push_back(destination(element, type));
  return slots;
}

int64_t Decoder::immediate(int64_t least, int64_t most) {
  const Operand& operand = take();
  const int64_t value = operand.value;
  if (operand.kind != Kind::kInteger || value < least || value > most) {
    reject("operand ", next_operand_, " should be a constant from ", least, " to ", most);
  }
  return value;
}

Address Decoder::address(const Operand& base, Space space) {
  if (base.kind == Kind::kInteger) return {space, constant(0), 0, base.value};
  const Symbol symbol = look_up(base);
  if (symbol.bits < 32 || symbol.bits > 64 || base.negated) reject(base.name, " cannot hold an address");
  if (symbol.space) {
    // The arguments of a call are declared `.param` and kept in local memory.
    const bool agrees = space == Space::kGeneric || space == symbol.space ||
                        (space == Space::kSharedCluster && symbol.space == Space::kShared) ||
                        (space == Space::kParam && symbol.space == Space::kLocal);
    if (!agrees) reject(base.name, " lies in another state space");
    space = *symbol.space;
  }
  return {space, symbol.slot, ~uint64_t{0} >> (64 - symbol.bits), base.value};
}

Address Decoder::address(Space space) {
  const Operand& operand = take();
  if (operand.kind != Kind::kAddress || operand.elements.size() != 1) {
    reject("operand ", next_operand_, " should be an address");
  }
  return address(operand.elements[0], space);
}

std::pair<Address, std::vector<Slot>> Decoder::tensor_address(size_t rank) {
  const Operand& operand = take();
  if (operand.kind != Kind::kAddress || operand.elements.size() != 2) {
    reject("operand ", next_operand_, " should be a tensor map and its coordinates");
  }
  std::vector<Slot> coordinates;
  for (const Operand& element : elements(operand.elements[1], rank)) {
    coordinates.push_back(source(element, kB32));
  }
  return {address(operand.elements[0], Space::kGeneric), coordinates};
}

std::string_view Decoder::label() {
  const Operand& operand = take();
  if (operand.kind != Kind::kName || operand.value != 0 || operand.negated) reject("expected a label");
  return operand.name;
}

void Decoder::branch_target() { symbols_.branch_to(label(), statement_.line); }

void Decoder::indexed_branch_targets() {
  prototype_.branch_index = source(kB32);
  symbols_.branch_to_one_of(label(), statement_.line);
}

void Decoder::expect_sync_aligned() {
  expect("sync");
  expect("aligned");
  gather(Instruction::Gather::kWarp);
}

Slot Decoder::gather_members() {
  gather(Instruction::Gather::kMembers);
  return prototype_.members = source(kB32);
}

void Decoder::mark_as_mma(const std::vector<Slot>& registers) {
  symbols_.record_registers(registers, true);
  registers_.clear();
}

void Decoder::emit_nothing() {
  emit([](Warp&, LaneMask) {});
}

void Decoder::append(Execute execute) {
  symbols_.record_registers(registers_, false);
  program_.instructions.push_back(prototype_);
  last_emitted() = std::move(execute);
}

}  // namespace emulator
