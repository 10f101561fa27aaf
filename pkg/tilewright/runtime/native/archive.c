// Does for an archive what binder.py does for Python: checks a call, binds its plan and hands it to tw_run.
#include <cuda.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "launcher.h"
// After launcher.h, whose tables it uses.
#include "archive.h"
#include "sizes.h"
#include "status.h"
#include "tables.h"

#define FAIL(status, ...) (snprintf(message, TW_MESSAGE_BYTES, __VA_ARGS__), status)

// What has been loaded is only ever added to, so that a call takes no lock once its kernels are there.
typedef struct loaded {
  const struct loaded* next;
  unsigned char digest[32];
  CUdevice device;
  CUkernel kernel;
} loaded;

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static const loaded* _Atomic newest;
static atomic_int driver_version;  // 0 until it has started
static bool pdl_is_off;

int tw_checked(int result, const char* action, const char* subject, char* message) {
  if (result == CUDA_SUCCESS) return TW_OK;
  const char* name = NULL;
  tw_driver.cuGetErrorName(result, &name);
  return FAIL(TW_DRIVER_FAILED, "%s %s failed with %s (%d)", action, subject, name ? name : "an error",
              result);
}

static int start_driver(char* message) {
  const char* failure = tw_open_driver();
  if (failure) return FAIL(TW_DRIVER_FAILED, "no NVIDIA driver was found (%s)", failure);
#define CALL(name)         \
  {                        \
    #name, &tw_driver.name \
  }
  const struct {
    const char* name;
    void* field;
  } calls[] = {CALL(cuInit), CALL(cuDriverGetVersion), CALL(cuGetErrorName), CALL(cuDeviceGetName),
               CALL(cuDeviceGetAttribute), CALL(cuCtxGetCurrent), CALL(cuCtxGetDevice),
               CALL(cuCtxPushCurrent_v2), CALL(cuCtxPopCurrent_v2), CALL(cuStreamGetCtx),
               CALL(cuThreadExchangeStreamCaptureMode), CALL(cuLibraryLoadData), CALL(cuLibraryGetKernel),
               CALL(cuKernelGetFunction), CALL(cuKernelSetAttribute), CALL(cuTensorMapEncodeTiled),
               CALL(cuTensorMapEncodeIm2col), CALL(cuLaunchKernelEx),
               // For xla.c, which copies the host's arrays.
               CALL(cuDeviceGet), CALL(cuDevicePrimaryCtxRetain), CALL(cuMemAllocAsync), CALL(cuMemFreeAsync),
               CALL(cuMemcpyHtoD_v2), CALL(cuMemcpyDtoH_v2)};
  for (size_t i = 0; i < sizeof calls / sizeof *calls; ++i) {
    void* symbol = tw_find_symbol(calls[i].name);
    if (!symbol) return FAIL(TW_DRIVER_FAILED, "libcuda.so.1 lacks %s: upgrade the driver", calls[i].name);
    memcpy(calls[i].field, &symbol, sizeof symbol);
  }
  const char* pdl = getenv("TILEWRIGHT_PDL");
  pdl_is_off = pdl && !strcmp(pdl, "0");
  int version;
  TRY(DRIVER(cuInit, 0));
  TRY(DRIVER(cuDriverGetVersion, &version));
  driver_version = version;
  return TW_OK;
}

int tw_start(char* message) {
  if (driver_version) return TW_OK;
  pthread_mutex_lock(&loading);
  const int status = driver_version ? TW_OK : start_driver(message);
  pthread_mutex_unlock(&loading);
  return status;
}

// A plan's grids and splits were chosen for a number of SMs, so that must agree as well as the architecture.
static int check_gpu(const tw_archive* archive, CUdevice device, char* message) {
  int major, minor, sms;
  TRY(DRIVER(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  TRY(DRIVER(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
  TRY(DRIVER(cuDeviceGetAttribute, &sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
  if (major != archive->major || minor != archive->minor || sms != archive->sms) {
    char name[96];
    TRY(DRIVER(cuDeviceGetName, name, sizeof name, device));
    return FAIL(TW_WRONG_GPU,
                "the GPU is %s (compute capability %d.%d, %d SMs); the plans are for %s (%d.%d, %d SMs)",
                name, major, minor, sms, TEXT(archive, archive->product), archive->major, archive->minor,
                archive->sms);
  }
  const int version = driver_version;
  if (version >= archive->oldest_driver) return TW_OK;
  return FAIL(TW_DRIVER_FAILED, "the driver supports CUDA %d.%d and the kernels need %d.0: upgrade it",
              version / 1000, version % 1000 / 10, archive->oldest_driver / 1000);
}

static CUkernel find_loaded(const tw_kernel* wanted, CUdevice device) {
  for (const loaded* one = newest; one; one = one->next) {
    if (one->device == device && !memcmp(one->digest, wanted->digest, sizeof one->digest)) return one->kernel;
  }
  return NULL;
}

static int add_loaded(const tw_archive* archive, const tw_kernel* wanted, CUdevice device, char* message) {
  CUlibrary library;
  CUfunction function;
  loaded made = {.next = newest, .device = device};
  memcpy(made.digest, wanted->digest, sizeof made.digest);
  TRY(DRIVER(cuLibraryLoadData, &library, TEXT(archive, wanted->cubin), NULL, NULL, 0, NULL, NULL, 0));
  TRY(DRIVER(cuLibraryGetKernel, &made.kernel, library, TEXT(archive, wanted->name)));
  // The driver would otherwise put off loading into the context until the launch.
  TRY(DRIVER(cuKernelGetFunction, &function, made.kernel));
  TRY(DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, wanted->shared_bytes,
             made.kernel, device));
  loaded* kept = malloc(sizeof made);
  if (!kept) return FAIL(TW_DRIVER_FAILED, "the host is out of memory");
  *kept = made;
  newest = kept;
  return TW_OK;
}

static int load_kernel(const tw_archive* archive, uintptr_t index, CUdevice device, CUkernel* kernel,
                       char* message) {
  const tw_kernel* wanted = &ITEMS(tw_kernel, archive, archive->kernels)[index];
  if ((*kernel = find_loaded(wanted, device))) return TW_OK;
  // In any stricter mode, loading could break a capture: this stream's, or another thread's.
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  TRY(DRIVER(cuThreadExchangeStreamCaptureMode, &mode));
  pthread_mutex_lock(&loading);
  const int status = find_loaded(wanted, device) ? TW_OK : add_loaded(archive, wanted, device, message);
  pthread_mutex_unlock(&loading);
  tw_driver.cuThreadExchangeStreamCaptureMode(&mode);
  *kernel = find_loaded(wanted, device);
  return status;
}

// Fills in all that depends on the device and the driver. With no plan, it loads every kernel.
static int bind_here(const tw_archive* archive, tw_plan* plan, CUcontext context, char* message) {
  CUdevice device;
  TRY(DRIVER(cuCtxGetDevice, &device));
  TRY(check_gpu(archive, device, message));
  if (!plan) {
    CUkernel kernel;
    for (uint32_t i = 0; i < archive->kernels.count; ++i)
      TRY(load_kernel(archive, i, device, &kernel, message));
    return TW_OK;
  }
  plan->device = device;
  plan->primary_context = context;
  for (uint32_t i = 0; i < plan->launches.count; ++i) {
    tw_launch* launch = (tw_launch*)&ITEMS(tw_launch, plan, plan->launches)[i];
    TRY(load_kernel(archive, (uintptr_t)launch->kernel, device, &launch->kernel, message));
    launch->pdl &= !pdl_is_off && driver_version >= archive->first_pdl_driver;
    tw_map* maps = (tw_map*)ITEMS(tw_map, plan, launch->maps);
    for (uint32_t j = 0; j < launch->maps.count; ++j) {
      maps[j].repair = driver_version <= archive->last_faulty_driver;
    }
  }
  return TW_OK;
}

static int bind_to(const tw_archive* archive, tw_plan* plan, CUstream stream, char* message) {
  TRY(tw_start(message));
  CUcontext context, current;
  TRY(DRIVER(cuCtxGetCurrent, &current));
  if (!is_default_stream(stream)) {
    TRY(DRIVER(cuStreamGetCtx, stream, &context));
  } else if (!(context = current)) {
    return FAIL(TW_DRIVER_FAILED,
                "stream is a default one, and this thread has no context: call cudaSetDevice or "
                "cuCtxSetCurrent first, or pass another stream");
  }
  if (context == current) return bind_here(archive, plan, context, message);
  TRY(DRIVER(cuCtxPushCurrent_v2, context));
  const int status = bind_here(archive, plan, context, message);
  tw_driver.cuCtxPopCurrent_v2(&context);
  return status;
}

int tw_load(const tw_archive* archive, void* stream, char* message) {
  return bind_to(archive, NULL, stream, message);
}

static int check_tokens(const tw_archive* archive, const tw_function* function, int64_t tokens,
                        char* message) {
  if (0 <= tokens && tokens <= function->most_tokens) return TW_OK;
  return FAIL(TW_BAD_SIZE, "%s: tokens is %" PRId64 "; it must be from 0 to %" PRId64,
              TEXT(archive, function->name), tokens, function->most_tokens);
}

int tw_workspace(const tw_archive* archive, uint32_t index, int64_t tokens, size_t* bytes, char* message) {
  const tw_function* function = &ITEMS(tw_function, archive, archive->functions)[index];
  const tw_range* ranges = ITEMS(tw_range, archive, function->ranges);
  if (!bytes) return FAIL(TW_BAD_POINTER, "%s_workspace: bytes is null", TEXT(archive, function->name));
  *bytes = 0;
  TRY(check_tokens(archive, function, tokens, message));
  for (uint32_t i = 0; i < function->ranges.count && ranges[i].first <= tokens; ++i) {
    if (ranges[i].workspace_bytes > *bytes) *bytes = ranges[i].workspace_bytes;
  }
  return TW_OK;
}

// The caller frees it. Some range serves every count, so null means that there is no memory.
static tw_plan* plan_for(const tw_archive* archive, const tw_function* function, int64_t tokens) {
  for (uint32_t i = 0; i < function->ranges.count; ++i) {
    const tw_range* range = &ITEMS(tw_range, archive, function->ranges)[i];
    if (tokens < range->first || range->last < tokens) continue;
    uint64_t* words = malloc(range->words.count * sizeof *words);
    if (!words) break;
    memcpy(words, ITEMS(uint64_t, archive, range->words), range->words.count * sizeof *words);
    for (uint32_t j = 0; j < range->changes.count; ++j) {
      const tw_change* change = &ITEMS(tw_change, archive, range->changes)[j];
      memcpy(&words[change->index], &change->word, sizeof *words);
    }
    if (!range->program) return (tw_plan*)words;
    const tw_program* program = (const tw_program*)TEXT(words, range->program);
    int64_t registers[TW_MAX_REGISTERS];
    registers[0] = tokens;
    if (tw_evaluate(program, registers)) {
      tw_apply(program, registers, (char*)words);
      return (tw_plan*)words;
    }
    free(words);
  }
  return NULL;
}

// Their spans meet and their elements do not, as those of q and k in one fused projection.
static bool are_other_columns(const tw_array* left, const tw_array* right, uint64_t distance) {
  if (!left->pitch || left->pitch != right->pitch) return false;
  const uint64_t start = distance % left->pitch;
  return left->width <= start && start + right->width <= left->pitch;
}

static int fill_slots(const tw_archive* archive, const tw_function* function, const tw_plan* plan,
                      const void* const* pointers, size_t workspace_bytes, uint64_t* slots, char* message) {
  const tw_array* arrays = ITEMS(tw_array, archive, function->arrays);
  const char* own = TEXT(archive, function->name);
  for (uint32_t i = 0; i < plan->slots.count; ++i) {
    const tw_slot* span = &ITEMS(tw_slot, plan, plan->slots)[i];
    const char* name = TEXT(archive, arrays[i].name);
    slots[i] = arrays[i].argument < 0 ? 0 : (uintptr_t)pointers[arrays[i].argument];
    if (span->begin == span->end) continue;
    if (i == function->arrays.count - 1 && workspace_bytes < (uint64_t)span->end) {
      return FAIL(TW_BAD_SIZE, "%s: workspace_bytes is %zu; this call needs %" PRId64, own, workspace_bytes,
                  span->end);
    }
    if (!slots[i]) return FAIL(TW_BAD_POINTER, "%s: %s is null", own, name);
    if (slots[i] % TW_ALIGNMENT) {
      return FAIL(TW_BAD_POINTER, "%s: %s is 0x%" PRIx64 "; it must be aligned to %d bytes", own, name,
                  slots[i], TW_ALIGNMENT);
    }
  }
  for (uint32_t i = 0; i < plan->slots.count; ++i) {
    for (uint32_t j = 0; j < plan->slots.count; ++j) {
      if (!writes_near(plan, slots, i, j)) continue;
      const uint32_t low = slots[i] < slots[j] ? i : j, high = i + j - low;
      if (are_other_columns(&arrays[low], &arrays[high], slots[high] - slots[low])) continue;
      return FAIL(TW_BAD_POINTER, "%s: %s overlaps %s; it needs memory of its own", own,
                  TEXT(archive, arrays[i].name), TEXT(archive, arrays[j].name));
    }
  }
  return TW_OK;
}

int tw_call(const tw_archive* archive, uint32_t index, int64_t tokens, const void* const* pointers,
            size_t workspace_bytes, void* stream, char* message) {
  const tw_function* function = &ITEMS(tw_function, archive, archive->functions)[index];
  TRY(check_tokens(archive, function, tokens, message));
  if (tokens == 0) return TW_OK;
  tw_plan* plan = plan_for(archive, function, tokens);
  if (!plan) return FAIL(TW_DRIVER_FAILED, "the host is out of memory");
  uint64_t slots[TW_MAX_SLOTS];
  int status = fill_slots(archive, function, plan, pointers, workspace_bytes, slots, message);
  if (status == TW_OK) status = bind_to(archive, plan, stream, message);
  if (status == TW_OK) {
    const int result = tw_run(plan, (const char*)slots, (uintptr_t)stream, true);
    status = tw_checked(result, "launching", TEXT(archive, function->name), message);
  }
  free(plan);
  return status;
}
