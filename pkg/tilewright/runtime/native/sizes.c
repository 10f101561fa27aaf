// Binds a plan to other sizes, by running the program that core/sizes.py recorded. It knows no Python.
#include "sizes.h"

#include <string.h>

static int64_t value_of(int64_t operand, const int64_t* registers) {
  return operand & 1 ? registers[operand >> 1] : operand >> 1;
}

static int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a < 0 ? -a : a; }

// As Python would. False if a guard fails, or if Python would raise or need more than 64 bits.
static bool run_step(int64_t operation, int64_t a, int64_t b, int64_t* result) {
  if (a == INT64_MIN || b == INT64_MIN) return false;
  switch (operation) {
    case TW_ADD: return !__builtin_add_overflow(a, b, result);
    case TW_SUBTRACT: return !__builtin_sub_overflow(a, b, result);
    case TW_MULTIPLY: return !__builtin_mul_overflow(a, b, result);
    case TW_DIVIDE:
    case TW_MODULO: {
      if (b == 0) return false;
      const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
      *result = operation == TW_DIVIDE ? a / b - rounded_up : a % b + rounded_up * b;
      return true;
    }
    case TW_SHIFT: return 0 <= b && b < 63 && !__builtin_mul_overflow(a, INT64_C(1) << b, result);
    case TW_MIN: *result = a < b ? a : b; return true;
    case TW_MAX: *result = a > b ? a : b; return true;
    case TW_GCD: *result = gcd(a, b); return true;
    case TW_BIT_LENGTH: *result = a ? 64 - __builtin_clzll(a < 0 ? -a : a) : 0; return true;
    case TW_EQUAL: return a == b;
    case TW_UNEQUAL: return a != b;
    case TW_LESS: return a < b;
    case TW_AT_LEAST: return a >= b;
    default: return false;
  }
}

static const tw_patch* patches_of(const tw_program* program) {
  return (const tw_patch*)(program->steps + program->step_count);
}

bool tw_evaluate(const tw_program* program, int64_t* registers) {
  for (int64_t i = 0; i < program->step_count; ++i) {
    const tw_step* step = &program->steps[i];
    const int64_t a = value_of(step->left, registers), b = value_of(step->right, registers);
    if (!run_step(step->operation, a, b, &registers[program->input_count + i])) return false;
  }
  for (int64_t i = 0; i < program->patch_count; ++i) {
    const tw_patch* patch = &patches_of(program)[i];
    const int64_t value = value_of(patch->operand, registers);
    if (patch->bytes == 4 && value != (patch->is_signed ? (int64_t)(int32_t)value : (uint32_t)value)) {
      return false;
    }
  }
  return true;
}

void tw_apply(const tw_program* program, const int64_t* registers, char* plan) {
  for (int64_t i = 0; i < program->patch_count; ++i) {
    const tw_patch* patch = &patches_of(program)[i];
    const int64_t value = value_of(patch->operand, registers);
    memcpy(plan + patch->offset, &value, patch->bytes);  // CUDA's hosts are all little-endian
  }
}
