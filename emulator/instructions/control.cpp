// Control flow, and what a warp asks of its SM and its grid.
#include "instructions/families.h"
#include "machine/block.h"

namespace emulator {
namespace {

void decode_bra(Decoder& decoder) {
  decoder.accept("uni");
  decoder.branch_target();
  decoder.emit([](Warp&, LaneMask) { return Step::kBranch; });
}

void decode_brx(Decoder& decoder) {
  decoder.expect("idx");
  decoder.accept("uni");
  decoder.indexed_branch_targets();
  decoder.emit([](Warp&, LaneMask) { return Step::kBranch; });
}

// ret and exit
void decode_exit(Decoder& decoder) {
  if (decoder.mnemonic() == "ret") decoder.accept("uni");
  decoder.emit([](Warp&, LaneMask) { return Step::kExit; });
}

void emit_failure(Decoder& decoder, const char* cause) {
  decoder.emit([cause](Warp&, LaneMask) { fail(Fault::Kind::kIllegalInstruction, cause); });
}

void decode_trap(Decoder& decoder) { emit_failure(decoder, "the kernel trapped"); }

// Library code holds calls for its error paths, so those two fail only when they are reached.
void decode_call(Decoder& decoder) {
  decoder.accept("uni");
  if (decoder.peek().kind == Operand::Kind::kList) decoder.take();
  const std::string_view callee = decoder.take().name;
  if (callee != "__assertfail" && callee != "vprintf") {
    decoder.reject("calls are not emulated: inline ", callee);
  }
  if (decoder.take().kind != Operand::Kind::kList) decoder.reject("expected a list of arguments");
  emit_failure(decoder, callee == "vprintf" ? "printf is not emulated" : "an assertion failed");
}

void decode_nanosleep(Decoder& decoder) {
  decoder.source(decoder.type({"u32"}));
  decoder.emit_nothing();
}

void decode_griddepcontrol(Decoder& decoder) {
  decoder.require_sm(90);
  if (decoder.expect_any({"wait", "launch_dependents"}) != "wait") return decoder.emit_nothing();
  decoder.emit([](Warp& warp, LaneMask) { warp.clock.include({kPreviousKernel, 1}); });
}

Step resize_registers(Warp& warp, bool grows, uint32_t wanted) {
  Block& block = warp.block;
  const uint32_t held = warp.register_limit;
  if (block.knows_registers_at_launch() && (grows ? wanted < held : wanted > held)) {
    fail(Fault::Kind::kIllegalInstruction, "a warp with ", held, " registers cannot ",
         grows ? "grow" : "shrink", " to ", wanted);
  }
  if (wanted > held + block.spare_registers) {
    return warp.wait(Step::kBlocked, [&warp, wanted] {
      return concat("setmaxnreg is over budget: the warp wants ", wanted, " registers, has ",
                    warp.register_limit, ", and the block has ", warp.block.spare_registers, " to spare");
    });
  }
  block.spare_registers += held - wanted;
  warp.register_limit = wanted;
  ++warp.grid.events;
  return Step::kNext;
}

void decode_setmaxnreg(Decoder& decoder) {
  decoder.require_sm(90);
  if (decoder.target().suffix == 0) {
    decoder.reject("needs a target such as sm_90a, not ", decoder.target().name());
  }
  const bool grows = decoder.expect_any({"inc", "dec"}) == "inc";
  decoder.expect_sync_aligned();
  decoder.type({"u32"});
  const uint32_t wanted = decoder.immediate(24, 256);
  if (wanted % 8 != 0) decoder.reject("the count must be a multiple of 8");
  decoder.emit([=](Warp& warp, LaneMask) { return resize_registers(warp, grows, wanted); });
}

}  // namespace

Forms control_forms() {
  return {{"bra", {decode_bra}},
          {"brx", {decode_brx}},
          {"ret", {decode_exit}},
          {"exit", {decode_exit}},
          {"trap", {decode_trap}},
          {"call", {decode_call}},
          {"nanosleep", {decode_nanosleep}},
          {"griddepcontrol", {decode_griddepcontrol}},
          {"setmaxnreg", {decode_setmaxnreg}}};
}

}  // namespace emulator
