// An MLP block from C: x += down(silu(gate(h)) * up(h)), where h is rms_norm(x). See docs/guide/export.md.
#include <stdio.h>
#include <stdlib.h>

#include "tw_mlp.h"

// From cuda.h. A program that has the toolkit would rather use cudaMalloc and cudaMemcpy.
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSetCurrent(void* context);
int cuMemAlloc_v2(void** address, size_t bytes);
int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes);
int cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes);

enum { WIDTH = 256, TOKENS = 5 };

static void cuda(int result) {
  if (result == 0) return;
  fprintf(stderr, "the driver failed with error %d\n", result);
  exit(1);
}

static void check(tw_status status) {
  if (status == TW_OK) return;
  fprintf(stderr, "%s\n", tw_mlp_message());
  exit(1);
}

// A bfloat16 is the upper half of a float.
typedef union {
  float value;
  uint32_t bits;
} single;

static tw_bfloat16* filled(size_t rows, float value) {
  static tw_bfloat16 on_host[WIDTH * WIDTH];
  for (size_t i = 0; i < rows * WIDTH; ++i) on_host[i].bits = (single){value}.bits >> 16;
  void* array;
  cuda(cuMemAlloc_v2(&array, rows * WIDTH * sizeof *on_host));
  cuda(cuMemcpyHtoD_v2(array, on_host, rows * WIDTH * sizeof *on_host));
  return array;
}

int main(void) {
  void *context, *workspace = NULL;
  const size_t bytes = TW_MLP_WORKSPACE_BYTES;
  cuda(cuInit(0));
  cuda(cuDevicePrimaryCtxRetain(&context, 0));
  cuda(cuCtxSetCurrent(context));
  if (bytes) cuda(cuMemAlloc_v2(&workspace, bytes));

  tw_bfloat16 *x = filled(TOKENS, 2), *normed = filled(TOKENS, 0), *hidden = filled(TOKENS, 0);
  const tw_bfloat16 *gain = filled(1, 1), *gate = filled(WIDTH, 1.0f / 16), *up = filled(WIDTH, 1.0f / 256);
  const tw_bfloat16* down = filled(WIDTH, 1.0f / 128);

  tw_stream stream = NULL;
  check(tw_mlp_norm(TOKENS, x, gain, normed, workspace, bytes, stream));
  check(tw_mlp_gate_up(TOKENS, normed, gate, up, hidden, workspace, bytes, stream));
  check(tw_mlp_down(TOKENS, hidden, down, x, x, workspace, bytes, stream));

  tw_bfloat16 last;
  cuda(cuMemcpyDtoH_v2(&last, x + TOKENS * WIDTH - 1, sizeof last));
  printf("x is now %g\n", (single){.bits = (uint32_t)last.bits << 16}.value);  // 2 + 2 * silu(16) * 1

  if (tw_mlp_norm(1000, x, gain, normed, workspace, bytes, stream) != TW_OK) puts(tw_mlp_message());
}
