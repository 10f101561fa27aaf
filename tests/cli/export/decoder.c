// Runs examples/export/decoder.csv on the arrays that decoder.py saved in this folder. The token counts that
// it is given take turns: one in a graph, the next in several threads at once. It saves what each leaves in
// x.
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "tw_decoder.h"

enum { WIDTH = 256, KEYS = 128, ROW_BYTES = 2 * WIDTH, THREADS = 2 };

#define CHECK(call)                                                                           \
  do {                                                                                        \
    const int failed = (call);                                                                \
    if (failed) fprintf(stderr, "%s: %d %s\n", #call, failed, tw_decoder_message()), exit(1); \
  } while (0)

static CUcontext context;

static void* allocate(size_t bytes) {
  CUdeviceptr address;
  CHECK(cuMemAlloc(&address, bytes ? bytes : 1));
  return (void*)address;
}

static void* load(const char* name, int tokens) {
  char path[64];
  snprintf(path, sizeof path, tokens ? "%s.%d" : "%s", name, tokens);
  FILE* file = fopen(path, "rb");
  char* bytes = malloc(2 << 20);
  const size_t count = fread(bytes, 1, 2 << 20, file);
  void* array = allocate(count);
  CHECK(cuMemcpyHtoD((CUdeviceptr)array, bytes, count));
  free(bytes);
  fclose(file);
  return array;
}

typedef struct {
  int tokens, run;  // run 0 is captured
} job;

static void* run_layer(void* given) {
  const int tokens = ((job*)given)->tokens, run = ((job*)given)->run;
  CUstream stream;
  CHECK(cuCtxSetCurrent(context));
  CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  void *gain = load("gain", 0), *qkv_weight = load("qkv", 0), *cos_sin = load("cos_sin", 0);
  void *keys = load("keys", 0), *values = load("values", 0), *table = load("table", 0);
  void *project = load("project", 0), *router = load("router", 0), *gate_up = load("gate_up", 0);
  void *down = load("down", 0), *gate = load("gate", 0), *up = load("up", 0), *packed = load("packed", 0);
  void *x = load("x", tokens), *positions = load("positions", tokens), *slots = load("slots", tokens);
  void *starts = load("starts", tokens), *lengths = load("lengths", tokens);
  const size_t row_bytes = tokens * ROW_BYTES, bytes = TW_DECODER_WORKSPACE_BYTES;
  tw_bfloat16 *h = allocate(row_bytes), *q = allocate(2 * row_bytes), *k = q + WIDTH, *v = k + KEYS;
  void *attended = allocate(row_bytes), *mixed = allocate(row_bytes), *hidden = allocate(row_bytes);
  void *logits = allocate(tokens * 16), *ids = allocate(tokens * 8), *shares = allocate(tokens * 8);
  void* workspace = allocate(bytes);
  CHECK(cuStreamSynchronize(NULL));

  if (run == 0) CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
#define OP(name, ...) CHECK(tw_decoder_##name(tokens, __VA_ARGS__, workspace, bytes, stream))
  OP(norm, x, gain, h);
  OP(qkv, h, qkv_weight, q);
  OP(rope, q, k, cos_sin, positions, v, keys, values, slots);
  OP(attention, q, keys, values, starts, lengths, table, attended);
  OP(project, attended, project, x, x);
  OP(norm, x, gain, h);
  OP(router, h, router, logits);
  OP(route, logits, ids, shares);
  OP(experts, h, gate_up, down, ids, shares, mixed);
  OP(shared_gate_up, h, gate, up, hidden);
  OP(shared_down, hidden, packed, x, x);
  OP(add, x, mixed, x);
  if (run == 0) {
    CUgraph graph;
    CUgraphExec ready;
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&ready, graph, 0));
    CHECK(cuGraphLaunch(ready, stream));
  }
  CHECK(cuStreamSynchronize(stream));

  char path[64], result[TW_DECODER_ADD_MAX_TOKENS * ROW_BYTES];
  CHECK(cuMemcpyDtoH(result, (CUdeviceptr)x, row_bytes));
  snprintf(path, sizeof path, "result.%d.%d", tokens, run);
  FILE* file = fopen(path, "wb");
  fwrite(result, 1, row_bytes, file);
  fclose(file);
  return NULL;
}

int main(int count, char** arguments) {
  CHECK(cuInit(0));
  CHECK(cuDevicePrimaryCtxRetain(&context, 0));
  for (int i = 1; i < count; ++i) {
    const int tokens = atoi(arguments[i]);
    // A count's first run loads its kernels: within the capture, or in threads that race.
    if (i % 2) run_layer(&(job){tokens, 0});
    pthread_t threads[THREADS];
    job jobs[THREADS];
    for (int t = 0; t < THREADS && i % 2 == 0; ++t) {
      jobs[t] = (job){tokens, 1 + t};
      CHECK(pthread_create(&threads[t], NULL, run_layer, &jobs[t]));
    }
    for (int t = 0; t < THREADS && i % 2 == 0; ++t) CHECK(pthread_join(threads[t], NULL));
  }
}
