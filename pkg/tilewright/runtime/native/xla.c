// XLA's FFI handlers. A call's one attribute is an archive of one function, whose pointers are the call's
// operands and then its results. It links nothing of XLA's, and needs no Python.
#include <cuda.h>
#include <stdbool.h>
#include <stdio.h>

#include "driver.h"
#include "launcher.h"
// After launcher.h, whose tables it uses.
#include "archive.h"
#include "status.h"
#include "tables.h"
#include "xla_types.h"

// An operand that is written is a result as well.
enum { MOST_BUFFERS = 2 * TW_MAX_SLOTS };

typedef struct {
  const tw_archive* archive;
  const tw_array* arrays;
  uint32_t array_count;
  int64_t operand_count;
  void* pointers[MOST_BUFFERS];
  char message[TW_MESSAGE_BYTES];
} xla_call;

// XLA asks once, as a handler is registered. JAX 0.6 refuses any version after 0.1, and later ones take it.
static bool describes(const xla_frame* frame, uint32_t traits) {
  const xla_extension* asked = frame->head.extensions;
  if (!asked || asked->kind != XLA_METADATA) return false;
  asked->metadata->version = (xla_version){{sizeof(xla_version), NULL}, 0, 1};
  asked->metadata->traits = traits;
  return true;
}

static int read_frame(const xla_frame* frame, xla_call* call) {
  const xla_attributes* given = &frame->attributes;
  const bool is_ours = given->count == 1 && given->kinds[0] == XLA_STRING &&
                       given->values[0]->length >= sizeof(tw_archive) &&
                       (uintptr_t)given->values[0]->start % sizeof(uint64_t) == 0 &&
                       frame->operands.count + frame->results.count <= MOST_BUFFERS;
  if (!is_ours) {
    snprintf(call->message, TW_MESSAGE_BYTES, "this custom call was not made by tilewright.jax");
    return TW_BAD_POINTER;
  }
  call->archive = (const tw_archive*)given->values[0]->start;
  const tw_function* function = ITEMS(tw_function, call->archive, call->archive->functions);
  call->arrays = ITEMS(tw_array, call->archive, function->arrays);
  call->array_count = function->arrays.count;
  call->operand_count = frame->operands.count;
  void** next = call->pointers;
  for (int64_t i = 0; i < frame->operands.count; ++i) *next++ = frame->operands.items[i]->data;
  for (int64_t i = 0; i < frame->results.count; ++i) *next++ = frame->results.items[i]->data;
  return TW_OK;
}

static int launch(xla_call* call, void* const* pointers, void* stream) {
  const size_t workspace_bytes = call->arrays[call->array_count - 1].bytes;
  return tw_call(call->archive, 0, 1, (const void* const*)pointers, workspace_bytes, stream, call->message);
}

static void* as_error(const xla_frame* frame, int status, const char* message) {
  if (status == TW_OK) return NULL;
  return frame->api->make_error(
      &(xla_error_request){{sizeof(xla_error_request), NULL}, message, XLA_FAILED_PRECONDITION});
}

void* tw_xla_on_gpu(void* given) {
  const xla_frame* frame = given;
  if (describes(frame, XLA_COMMAND_BUFFER_COMPATIBLE)) return NULL;
  xla_stream_request asked = {{sizeof asked, NULL}, frame->context, NULL};
  void* error = frame->api->get_stream(&asked);
  if (error) return error;
  xla_call call;
  int status = read_frame(frame, &call);
  if (status == TW_OK) status = launch(&call, call.pointers, asked.stream);
  return as_error(frame, status, call.message);
}

static int run_on_copies(xla_call* call, void** copies, char* message) {
  const tw_array *first = call->arrays, *workspace = first + call->array_count - 1;
  for (const tw_array* one = first; one <= workspace; ++one) {
    if (!one->bytes) continue;
    CUdeviceptr copy;
    TRY(DRIVER(cuMemAllocAsync, &copy, one->bytes, NULL));
    copies[one->argument] = (void*)copy;
    if (one->argument >= call->operand_count) continue;
    TRY(DRIVER(cuMemcpyHtoD_v2, copy, call->pointers[one->argument], one->bytes));
  }
  TRY(launch(call, copies, NULL));
  for (const tw_array* one = first; one < workspace; ++one) {
    if (!one->bytes || !one->written) continue;
    TRY(DRIVER(cuMemcpyDtoH_v2, call->pointers[one->argument], (CUdeviceptr)copies[one->argument],
               one->bytes));
  }
  return TW_OK;
}

static int run_on_first_gpu(xla_call* call, char* message) {
  // The context is held until the process ends. Two threads may both retain it.
  static CUcontext _Atomic primary;
  TRY(tw_start(message));
  CUcontext context = primary;
  if (!context) {
    CUdevice device;
    TRY(DRIVER(cuDeviceGet, &device, 0));
    TRY(DRIVER(cuDevicePrimaryCtxRetain, &context, device));
    primary = context;
  }
  TRY(DRIVER(cuCtxPushCurrent_v2, context));
  void* copies[MOST_BUFFERS] = {0};
  const int status = run_on_copies(call, copies, message);
  for (int i = 0; i < MOST_BUFFERS; ++i) {
    if (copies[i]) tw_driver.cuMemFreeAsync((CUdeviceptr)copies[i], NULL);
  }
  tw_driver.cuCtxPopCurrent_v2(&context);
  return status;
}

// As with any arrays on the host, the kernels run on device 0, on copies.
void* tw_xla_on_host(void* given) {
  const xla_frame* frame = given;
  if (describes(frame, 0)) return NULL;
  xla_call call;
  int status = read_frame(frame, &call);
  if (status == TW_OK) status = run_on_first_gpu(&call, call.message);
  return as_error(frame, status, call.message);
}
