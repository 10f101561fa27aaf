#pragma once

#include <cstdint>
#include <string_view>

#include "ptx/message.h"

namespace emulator {

struct Token {
  enum class Kind { kWord, kDirective, kNumber, kString, kPunctuation, kEnd };

  Kind kind = Kind::kEnd;
  std::string_view text;
  uint32_t line = 1;
};

// Splits PTX into tokens. An opcode and its modifiers, like `ld.shared::cta.u32`, are one word.
class Lexer {
 public:
  explicit Lexer(std::string_view text) : text_(text) { advance(); }

  const Token& peek() const { return next_; }
  Token take();
  bool accept(std::string_view text);
  void expect(std::string_view text);
  std::string_view word();
  uint64_t integer();
  uint32_t integer_up_to(uint32_t limit);

  // Drops the tokens that remain on `line`: `.loc` and `.file` end without a semicolon.
  void skip_line(uint32_t line);
  // Drops tokens up to and including the next `;` or balanced `{ }`.
  void skip_declaration();

  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    invalid_ptx(next_.line, parts...);
  }
  [[noreturn]] void reject_token(std::string_view wanted) const;

 private:
  void advance();
  void skip_space_and_comments();
  size_t end_of_word(bool with_dots) const;
  size_t end_of_number() const;

  std::string_view text_;
  size_t position_ = 0;
  uint32_t line_ = 1;
  Token next_;
};

}  // namespace emulator
