#include "ptx/module.h"

#include <algorithm>
#include <charconv>

#include "ptx/kernel_parser.h"

namespace emulator {
namespace {

Target parse_target(Lexer& lexer) {
  const std::string_view name = lexer.peek().text;
  Target target;
  if (name.starts_with("sm_")) std::from_chars(name.begin() + 3, name.end(), target.sm);
  if (name.ends_with('a') || name.ends_with('f')) target.suffix = name.back();
  if (target.sm <= 0 || target.name() != name) lexer.reject_token("a target such as sm_90a");
  lexer.take();
  if (lexer.accept(",")) lexer.expect("debug");
  return target;
}

Target parse_header(Lexer& lexer) {
  lexer.expect(".version");
  if (lexer.peek().kind != Token::Kind::kNumber) lexer.reject_token("a version");
  lexer.take();
  lexer.expect(".target");
  const Target target = parse_target(lexer);
  lexer.expect(".address_size");
  lexer.expect("64");
  return target;
}

std::shared_ptr<Variable> allocate(const Declaration& declaration) {
  auto variable = std::make_shared<Variable>();
  variable->storage.resize(declaration.bytes + declaration.alignment);
  const uint64_t base = round_up(reinterpret_cast<uint64_t>(variable->storage.data()), declaration.alignment);
  variable->extent = {base, declaration.bytes};
  std::ranges::copy(declaration.initial, reinterpret_cast<uint8_t*>(base));
  return variable;
}

}  // namespace

Module parse_module(std::string_view ptx) {
  Lexer lexer(ptx);
  ModuleScope scope;
  scope.target = parse_header(lexer);
  Module module{scope.target.name(), {}};

  while (lexer.peek().kind != Token::Kind::kEnd) {
    const uint32_t line = lexer.peek().line;
    for (const char* linkage : {".visible", ".weak", ".extern"}) lexer.accept(linkage);
    if (lexer.accept(".entry")) {
      module.kernels.push_back(parse_kernel(lexer, scope));
    } else if (lexer.accept(".shared")) {
      const Declaration declaration = parse_declaration(lexer);
      scope.shared[declaration.name] = declaration;
      lexer.expect(";");
    } else if (lexer.accept(".global") || lexer.accept(".const")) {
      const Declaration declaration = parse_declaration(lexer);
      scope.variables[declaration.name] = allocate(declaration);
      lexer.expect(";");
    } else if (lexer.accept(".file")) {
      lexer.skip_line(line);
    } else if (lexer.accept(".func") || lexer.accept(".section") || lexer.accept(".pragma")) {
      lexer.skip_declaration();  // a function matters only if it is called, and `call` refuses that
    } else {
      lexer.reject_token("a kernel or a variable");
    }
  }
  return module;
}

}  // namespace emulator
