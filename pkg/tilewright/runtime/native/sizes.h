// A program that binds a plan to other sizes, as plan_image.py packs it: every field is an int64_t.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { TW_MAX_REGISTERS = 2048 };

// As in core/sizes.py. The last four are guards, and write no register.
enum {
  TW_ADD,
  TW_SUBTRACT,
  TW_MULTIPLY,
  TW_DIVIDE,
  TW_MODULO,
  TW_SHIFT,
  TW_MIN,
  TW_MAX,
  TW_GCD,
  TW_BIT_LENGTH
};
enum { TW_EQUAL = TW_BIT_LENGTH + 1, TW_UNEQUAL, TW_LESS, TW_AT_LEAST };

// An operand is twice a constant, or twice a register's number plus one. The arrays' shapes and strides are
// in the first registers, and each step has the next one.
typedef struct {
  int64_t operation, left, right;
} tw_step;

// An integer in the plan that depends on the sizes.
typedef struct {
  int64_t offset, bytes, is_signed, operand;
} tw_patch;

typedef struct {
  int64_t input_count, step_count, patch_count;
  tw_step steps[];  // and after them the patches
} tw_program;

// Whether the plan serves the arrays whose axes are in the first registers.
bool tw_evaluate(const tw_program* program, int64_t* registers);

// Writes what tw_evaluate worked out into a copy of the plan.
void tw_apply(const tw_program* program, const int64_t* registers, char* plan);
