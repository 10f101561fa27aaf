#include "ptx/kernel_parser.h"

#include "instructions/families.h"
#include "ptx/decoder.h"

namespace emulator {
namespace {

constexpr uint32_t kMaxParameterBytes = 32764;

class KernelParser {
 public:
  KernelParser(Lexer& lexer, const ModuleScope& module) : lexer_(lexer), symbols_(module, *program_) {}

  Kernel parse() {
    kernel_.name = lexer_.word();
    parse_parameters();
    while (lexer_.peek().text != "{") parse_attribute();
    uint32_t last_line = 0;
    do {
      last_line = lexer_.peek().line;
      parse_body_item();
    } while (symbols_.in_body());
    decode({last_line, std::nullopt, "ret", {}});
    kernel_.static_shared_bytes = symbols_.finish();
    kernel_.program = program_;
    return kernel_;
  }

 private:
  void require_new(bool is_new, std::string_view name) const {
    if (!is_new) lexer_.reject(name, " is declared twice");
  }

  void parse_parameters() {
    if (!lexer_.accept("(") || lexer_.accept(")")) return;
    do {
      lexer_.expect(".param");
      const Declaration parameter = parse_declaration(lexer_);
      const uint32_t offset = round_up(kernel_.parameter_bytes, parameter.alignment);
      kernel_.parameters.push_back({offset, parameter.bytes});
      kernel_.parameter_bytes = offset + parameter.bytes;
      if (kernel_.parameter_bytes > kMaxParameterBytes) {
        lexer_.reject("the parameters take more than ", kMaxParameterBytes, " bytes");
      }
      require_new(symbols_.declare_parameter(parameter.name, offset), parameter.name);
    } while (lexer_.accept(","));
    lexer_.expect(")");
  }

  Dim3 parse_extents() {
    Dim3 extents{1, 1, 1};
    size_t axis = 0;
    do {
      extents[axis] = lexer_.integer_up_to(1024);
      if (extents[axis] == 0) lexer_.reject("an extent is zero");
    } while (++axis < extents.size() && lexer_.accept(","));
    return extents;
  }

  void parse_attribute() {
    if (lexer_.accept(".reqntid")) {
      kernel_.required_block = parse_extents();
    } else if (lexer_.accept(".maxntid")) {
      kernel_.max_block = parse_extents();
    } else if (lexer_.accept(".reqnctapercluster")) {
      kernel_.required_cluster = parse_extents();
    } else if (lexer_.accept(".maxnreg")) {
      program_->max_registers = lexer_.integer_up_to(256);
    } else if (lexer_.accept(".minnctapersm") || lexer_.accept(".maxclusterrank")) {
      lexer_.integer();
    } else if (lexer_.accept(".pragma")) {
      lexer_.skip_declaration();
    } else if (!lexer_.accept(".explicitcluster")) {
      lexer_.reject_token("a kernel attribute or `{`");
    }
  }

  void parse_registers() {
    const Token token = lexer_.peek();
    const auto type =
        token.kind == Token::Kind::kDirective ? Type::named(token.text.substr(1)) : std::nullopt;
    if (!type) lexer_.reject_token("a register type");
    lexer_.take();
    do {
      const std::string_view name = lexer_.word();
      std::optional<uint32_t> count;
      if (lexer_.accept("<")) {
        count = lexer_.integer_up_to(UINT32_MAX);
        lexer_.expect(">");
      }
      require_new(symbols_.declare_register(name, *type, count), name);
    } while (lexer_.accept(","));
  }

  void parse_directive() {
    const uint32_t line = lexer_.peek().line;
    if (lexer_.accept(".loc")) return lexer_.skip_line(line);
    if (lexer_.accept(".pragma")) return lexer_.skip_declaration();
    if (lexer_.accept(".reg")) {
      parse_registers();
    } else if (lexer_.accept(".shared")) {
      const Declaration variable = parse_declaration(lexer_);
      require_new(symbols_.declare_shared(variable), variable.name);
    } else if (lexer_.accept(".local") || lexer_.accept(".param")) {
      const Declaration variable = parse_declaration(lexer_);
      require_new(symbols_.declare_local(variable), variable.name);
    } else {
      lexer_.reject("unknown directive ", lexer_.peek().text);
    }
    lexer_.expect(";");
  }

  void parse_label(std::string_view name) {
    if (!lexer_.accept(".branchtargets")) return require_new(symbols_.declare_label(name), name);
    std::vector<std::string_view> labels;
    do {
      labels.push_back(lexer_.word());
    } while (lexer_.accept(","));
    lexer_.expect(";");
    require_new(symbols_.declare_branch_targets(name, std::move(labels)), name);
  }

  void parse_body_item() {
    if (lexer_.accept("{")) return symbols_.open_scope();
    if (lexer_.accept("}")) return symbols_.close_scope();
    if (lexer_.accept(";")) return;
    if (lexer_.peek().kind == Token::Kind::kDirective) return parse_directive();

    Statement statement;
    statement.line = lexer_.peek().line;
    if (lexer_.accept("@")) statement.guard = parse_operand(lexer_);
    statement.opcode = lexer_.word();
    if (!statement.guard && lexer_.accept(":")) return parse_label(statement.opcode);
    if (lexer_.peek().text != ";") {
      do {
        statement.operands.push_back(parse_operand(lexer_));
      } while (lexer_.accept(","));
    }
    lexer_.expect(";");
    decode(statement);
  }

  void decode(const Statement& statement) {
    Decoder decoder(statement, symbols_, *program_);
    decode_instruction(decoder);
    decoder.finish();
  }

  Lexer& lexer_;
  std::shared_ptr<Program> program_ = std::make_shared<Program>();
  Symbols symbols_;
  Kernel kernel_;
};

}  // namespace

Kernel parse_kernel(Lexer& lexer, const ModuleScope& module) { return KernelParser(lexer, module).parse(); }

}  // namespace emulator
