#include "ptx/declaration.h"

#include "ptx/statement.h"
#include "ptx/type.h"

namespace emulator {
namespace {

constexpr uint32_t kMaxBytes = 1 << 26, kMaxAlignment = 1 << 16;

uint32_t parse_alignment(Lexer& lexer) {
  const uint32_t alignment = lexer.integer_up_to(kMaxAlignment);
  if (!std::has_single_bit(alignment)) lexer.reject("alignment ", alignment, " is not a power of two");
  return alignment;
}

// `.ptr .global .align 16` describes what a parameter points to, not the parameter.
void skip_pointer_attributes(Lexer& lexer) {
  if (!lexer.accept(".ptr")) return;
  for (const char* space : {".global", ".shared", ".const", ".local"}) lexer.accept(space);
  if (lexer.accept(".align")) parse_alignment(lexer);
}

std::vector<uint8_t> parse_initializer(Lexer& lexer, const Type& type) {
  std::vector<uint8_t> bytes;
  const bool braced = lexer.accept("{");
  do {
    const Operand element = parse_constant(lexer);
    uint64_t value = element.value;
    if (type.format && element.kind == Operand::Kind::kFloat64) {
      value = type.format->encode(kF64.decode(value));
    }
    for (int byte = 0; byte < type.bytes(); ++byte) bytes.push_back(value >> 8 * byte);
  } while (braced && lexer.accept(","));
  if (braced) lexer.expect("}");
  return bytes;
}

}  // namespace

Declaration parse_declaration(Lexer& lexer) {
  Declaration declaration;
  if (lexer.accept(".align")) declaration.alignment = parse_alignment(lexer);
  const Token token = lexer.peek();
  const auto type = token.kind == Token::Kind::kDirective ? Type::named(token.text.substr(1)) : std::nullopt;
  if (!type || type->is_predicate()) lexer.reject_token("a type");
  lexer.take();
  skip_pointer_attributes(lexer);
  if (lexer.accept(".align")) declaration.alignment = parse_alignment(lexer);
  declaration.alignment = std::max<uint32_t>(declaration.alignment, type->bytes());
  declaration.name = lexer.word();

  declaration.bytes = type->bytes();
  while (lexer.accept("[")) {
    if (lexer.peek().text == "]") declaration.unsized = true;
    declaration.bytes *=
        declaration.unsized ? 0 : lexer.integer_up_to(kMaxBytes / std::max(declaration.bytes, 1u));
    lexer.expect("]");
  }
  if (lexer.accept("=")) {
    declaration.initial = parse_initializer(lexer, *type);
    if (declaration.unsized) declaration.bytes = declaration.initial.size();
    if (declaration.initial.size() > declaration.bytes) {
      lexer.reject("too many values for ", declaration.name);
    }
  }
  return declaration;
}

}  // namespace emulator
