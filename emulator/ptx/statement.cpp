#include "ptx/statement.h"

#include <charconv>

namespace emulator {
namespace {

using Kind = Operand::Kind;

constexpr int kMaxNesting = 16;

Operand constant(Kind kind, uint64_t value) { return {kind, {}, value, false, {}}; }

template <class Value, class... Base>
Value take_number(Lexer& lexer, std::string_view digits, Base... base) {
  Value value{};
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, base...);
  if (error != std::errc() || end != digits.end()) lexer.reject_token("a number");
  lexer.take();
  return value;
}

Operand parse_literal(Lexer& lexer) {
  if (lexer.accept("WARP_SZ")) return constant(Kind::kInteger, kWarpSize);
  if (lexer.peek().kind != Token::Kind::kNumber) lexer.reject_token("an operand");
  const std::string_view text = lexer.peek().text;
  if (text.size() == 10 && (text.starts_with("0f") || text.starts_with("0F"))) {
    return constant(Kind::kFloat32, take_number<uint64_t>(lexer, text.substr(2), 16));
  }
  if (text.size() == 18 && (text.starts_with("0d") || text.starts_with("0D"))) {
    return constant(Kind::kFloat64, take_number<uint64_t>(lexer, text.substr(2), 16));
  }
  if (text.find_first_of(".eE") != text.npos && text.find_first_of("xX") == text.npos) {
    return constant(Kind::kFloat64, std::bit_cast<uint64_t>(take_number<double>(lexer, text)));
  }
  return constant(Kind::kInteger, lexer.integer());
}

Operand parse_sum(Lexer& lexer, int depth);

uint64_t integer_of(const Lexer& lexer, const Operand& operand) {
  if (operand.kind != Kind::kInteger) lexer.reject("constant expressions must be of integers");
  return operand.value;
}

Operand parse_factor(Lexer& lexer, int depth) {
  if (depth > kMaxNesting) lexer.reject("an operand is nested too deeply");
  if (lexer.accept("(")) {
    const Operand inner = parse_sum(lexer, depth + 1);
    lexer.expect(")");
    return inner;
  }
  if (lexer.accept("~")) return constant(Kind::kInteger, ~integer_of(lexer, parse_factor(lexer, depth + 1)));
  if (!lexer.accept("-")) return parse_literal(lexer);
  const Operand inner = parse_factor(lexer, depth + 1);
  if (inner.kind == Kind::kInteger) return constant(inner.kind, -inner.value);
  return constant(inner.kind, inner.value ^ uint64_t{1} << (inner.kind == Kind::kFloat32 ? 31 : 63));
}

Operand parse_product(Lexer& lexer, int depth) {
  Operand product = parse_factor(lexer, depth);
  while (lexer.accept("*")) {
    product.value = integer_of(lexer, product) * integer_of(lexer, parse_factor(lexer, depth));
  }
  return product;
}

Operand parse_sum(Lexer& lexer, int depth) {
  Operand sum = parse_product(lexer, depth);
  while (lexer.accept("+") || lexer.peek().text == "-") {
    sum.value = integer_of(lexer, sum) + integer_of(lexer, parse_product(lexer, depth));
  }
  return sum;
}

Operand parse_nested(Lexer& lexer, int depth);

Operand parse_group(Lexer& lexer, Kind kind, std::string_view closer, int depth) {
  Operand group = constant(kind, 0);
  if (kind == Kind::kList && lexer.accept(closer)) return group;
  do {
    group.elements.push_back(parse_nested(lexer, depth + 1));
  } while (lexer.accept(","));
  lexer.expect(closer);
  return group;
}

Operand parse_name(Lexer& lexer) {
  Operand operand;
  operand.negated = lexer.accept("!");
  operand.name = lexer.word();
  if (lexer.accept("+") || lexer.peek().text == "-") operand.value = integer_of(lexer, parse_constant(lexer));
  return operand;
}

bool starts_name(const Token& token) {
  return token.text == "!" || (token.kind == Token::Kind::kWord && token.text != "WARP_SZ");
}

// Parentheses hold either a constant expression or the arguments of a call.
bool starts_list(Lexer lookahead) {
  return lookahead.accept("(") && (starts_name(lookahead.peek()) || lookahead.peek().text == ")");
}

Operand parse_nested(Lexer& lexer, int depth) {
  if (depth > kMaxNesting) lexer.reject("an operand is nested too deeply");
  if (lexer.accept("[")) return parse_group(lexer, Kind::kAddress, "]", depth);
  if (lexer.accept("{")) return parse_group(lexer, Kind::kVector, "}", depth);
  if (starts_list(lexer) && lexer.accept("(")) return parse_group(lexer, Kind::kList, ")", depth);
  if (!starts_name(lexer.peek())) return parse_constant(lexer);

  const Operand first = parse_name(lexer);
  if (!lexer.accept("|")) return first;
  return {Kind::kPair, {}, 0, false, {first, parse_name(lexer)}};
}

}  // namespace

Operand parse_constant(Lexer& lexer) { return parse_sum(lexer, 0); }
Operand parse_operand(Lexer& lexer) { return parse_nested(lexer, 0); }

}  // namespace emulator
