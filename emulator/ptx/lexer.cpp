#include "ptx/lexer.h"

#include <algorithm>
#include <charconv>

namespace emulator {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$'; }

}  // namespace

Token Lexer::take() {
  if (next_.kind == Token::Kind::kEnd) reject("the text ends too soon");
  const Token token = next_;
  advance();
  return token;
}

bool Lexer::accept(std::string_view text) {
  if (next_.text != text) return false;
  advance();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) reject_token(concat("`", text, "`"));
}

void Lexer::reject_token(std::string_view wanted) const {
  if (next_.kind == Token::Kind::kEnd) reject("expected ", wanted, ", but the text ends");
  reject("expected ", wanted, ", found `", next_.text, "`");
}

std::string_view Lexer::word() {
  if (next_.kind != Token::Kind::kWord) reject_token("a name");
  return take().text;
}

uint64_t Lexer::integer() {
  if (next_.kind != Token::Kind::kNumber) reject_token("an integer");
  std::string_view digits = next_.text;
  if (digits.ends_with('U')) digits.remove_suffix(1);
  int base = digits.starts_with('0') ? 8 : 10;
  if (digits.starts_with("0x") || digits.starts_with("0X")) base = 16;
  if (digits.starts_with("0b") || digits.starts_with("0B")) base = 2;
  if (base == 16 || base == 2) digits.remove_prefix(2);

  uint64_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, base);
  if (error != std::errc() || end != digits.end()) reject_token("an integer");
  advance();
  return value;
}

uint32_t Lexer::integer_up_to(uint32_t limit) {
  const uint32_t line = next_.line;
  const uint64_t value = integer();
  if (value > limit) invalid_ptx(line, value, " is over the limit of ", limit);
  return value;
}

void Lexer::skip_line(uint32_t line) {
  while (next_.kind != Token::Kind::kEnd && next_.line == line) advance();
}

void Lexer::skip_declaration() {
  for (int depth = 0;;) {
    const std::string_view text = take().text;
    if (text == "{") ++depth;
    if (text == "}") --depth;
    if (depth <= 0 && (text == "}" || text == ";")) return;
  }
}

void Lexer::skip_space_and_comments() {
  while (position_ < text_.size()) {
    const std::string_view rest = text_.substr(position_);
    size_t length = 1;
    if (rest.starts_with("//")) {
      length = std::min(rest.find('\n'), rest.size());
    } else if (rest.starts_with("/*")) {
      length = rest.find("*/", 2);
      if (length == rest.npos) invalid_ptx(line_, "a comment never ends");
      length += 2;
    } else if (rest[0] != ' ' && rest[0] != '\t' && rest[0] != '\r' && rest[0] != '\n') {
      return;
    }
    line_ += std::count(rest.begin(), rest.begin() + length, '\n');
    position_ += length;
  }
}

size_t Lexer::end_of_word(bool with_dots) const {
  size_t end = position_ + 1;
  while (end < text_.size()) {
    const char c = text_[end];
    if (is_letter(c) || is_digit(c) || (with_dots && c == '.')) {
      ++end;
    } else if (text_.substr(end).starts_with("::")) {
      end += 2;
    } else {
      break;
    }
  }
  return end;
}

size_t Lexer::end_of_number() const {
  size_t end = end_of_word(true);
  const std::string_view text = text_.substr(position_, end - position_);
  const bool open_exponent =
      text.find_first_not_of("0123456789.") == text.size() - 1 && (text.back() == 'e' || text.back() == 'E');
  if (open_exponent && end < text_.size() && (text_[end] == '+' || text_[end] == '-')) {
    for (++end; end < text_.size() && is_digit(text_[end]);) ++end;
  }
  return end;
}

void Lexer::advance() {
  skip_space_and_comments();
  next_ = {Token::Kind::kEnd, {}, line_};
  if (position_ == text_.size()) return;

  const char first = text_[position_];
  size_t end = position_ + 1;
  if (is_letter(first) || first == '%') {
    next_.kind = Token::Kind::kWord;
    end = end_of_word(true);
  } else if (first == '.') {
    next_.kind = Token::Kind::kDirective;
    end = end_of_word(false);
  } else if (is_digit(first)) {
    next_.kind = Token::Kind::kNumber;
    end = end_of_number();
  } else if (first == '"') {
    next_.kind = Token::Kind::kString;
    end = text_.find_first_of("\"\n", end);
    if (end == text_.npos || text_[end] != '"') reject("a string never ends");
    ++end;
  } else if (std::string_view(",;:{}[]()<>+-*/!~@|&^=").find(first) != text_.npos) {
    next_.kind = Token::Kind::kPunctuation;
  } else {
    reject("unexpected character ", Hex{static_cast<uint8_t>(first)});
  }
  next_.text = text_.substr(position_, end - position_);
  position_ = end;
}

}  // namespace emulator
