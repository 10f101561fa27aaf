// Runs a launch plan: picks the context, encodes the tensor maps and launches. It knows no op and no Python.
#include <cuda.h>
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "driver.h"
#include "launcher.h"
#include "tables.h"

tw_driver_calls tw_driver;
static void* libcuda;

const char* tw_open_driver(void) {
  libcuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return libcuda ? NULL : dlerror();
}

void* tw_find_symbol(const char* name) { return dlsym(libcuda, name); }

static bool may_overlap(const tw_plan* plan, const uint64_t* slots) {
  for (uint32_t i = 0; i < plan->slots.count; ++i) {
    if (!ITEMS(tw_slot, plan, plan->slots)[i].written) continue;
    for (uint32_t j = 0; j < plan->slots.count; ++j) {
      if (writes_near(plan, slots, i, j)) return true;
    }
  }
  return false;
}

static bool is_small(const tw_map* map) {
  const uint64_t element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4,
                                    8, 2, 4, 4, 4, 1, 1, 1};  // by CUtensorMapDataType
  uint64_t span = map->extents[0] * (map->interleave ? 16 * map->interleave : element_bytes[map->data_type]);
  for (uint32_t axis = 1; axis < map->rank; ++axis) span += (map->extents[axis] - 1) * map->strides[axis - 1];
  return span < 128 << 10;
}

// Some drivers set a bit in the maps of small tensors that makes Blackwell fault.
static void repair_small_map(char* map) {
  uint64_t word;
  memcpy(&word, map + sizeof word, sizeof word);
  word &= ~(UINT64_C(1) << 21);
  memcpy(map + sizeof word, &word, sizeof word);
}

static int call_encoder(const tw_map* map, void* base, CUtensorMap* encoded) {
  switch (map->mode) {
    case TW_TILED:
      return tw_driver.cuTensorMapEncodeTiled(encoded, map->data_type, map->rank, base, map->extents,
                                              map->strides, map->box, map->element_strides, map->interleave,
                                              map->swizzle, map->l2_promotion, map->fill);
    case TW_IM2COL:
      return tw_driver.cuTensorMapEncodeIm2col(encoded, map->data_type, map->rank, base, map->extents,
                                               map->strides, map->lower, map->upper, map->box[0], map->box[1],
                                               map->element_strides, map->interleave, map->swizzle,
                                               map->l2_promotion, map->fill);
    default: {
      // Drivers before CUDA 12.8 lack it.
      __typeof__(&cuTensorMapEncodeIm2colWide) encode_wide;
      void* symbol = tw_find_symbol("cuTensorMapEncodeIm2colWide");
      memcpy(&encode_wide, &symbol, sizeof symbol);
      if (!encode_wide) return CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER;
      return encode_wide(encoded, map->data_type, map->rank, base, map->extents, map->strides, map->lower[0],
                         map->upper[0], map->box[0], map->box[1], map->element_strides, map->interleave,
                         map->wide_mode, map->swizzle, map->l2_promotion, map->fill);
    }
  }
}

int tw_resident_clusters(int* clusters, CUfunction kernel, unsigned blocks, unsigned threads,
                         unsigned shared_bytes) {
  CUlaunchAttribute size = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {blocks, 1, 1}};
  const CUlaunchConfig config = {blocks, 1, 1, threads, 1, 1, shared_bytes, .attrs = &size, .numAttrs = 1};
  return tw_driver.cuOccupancyMaxActiveClusters(clusters, kernel, &config);
}

int tw_encode(const tw_map* map, const uint64_t* slots, char* field) {
  TRY(call_encoder(map, (void*)(slots[map->address.slot] + map->address.offset), (CUtensorMap*)field));
  if (map->repair && is_small(map)) repair_small_map(field);
  return CUDA_SUCCESS;
}

static int launch_one(const tw_plan* plan, const tw_launch* launch, const uint64_t* slots, CUstream stream) {
  _Alignas(128) char arguments[TW_MAX_ARGUMENT_BYTES];
  memcpy(arguments, ITEMS(char, plan, launch->arguments), launch->arguments.count);
  for (uint32_t i = 0; i < launch->relocations.count; ++i) {
    const tw_relocation* pointer = &ITEMS(tw_relocation, plan, launch->relocations)[i];
    const uint64_t address = slots[pointer->address.slot] + pointer->address.offset;
    memcpy(arguments + pointer->field, &address, sizeof address);
  }
  for (uint32_t i = 0; i < launch->maps.count; ++i) {
    const tw_map* map = &ITEMS(tw_map, plan, launch->maps)[i];
    TRY(tw_encode(map, slots, arguments + map->field));
  }

  CUlaunchAttribute attributes[2];
  unsigned attribute_count = 0;
  if (launch->cluster_blocks > 1) {
    attributes[attribute_count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                                        .value.clusterDim = {launch->cluster_blocks, 1, 1}};
  }
  if (launch->pdl) {
    attributes[attribute_count++] =
        (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                            .value.programmaticStreamSerializationAllowed = 1};
  }
  const CUlaunchConfig config = {
      .gridDimX = launch->blocks,
      .gridDimY = 1,
      .gridDimZ = 1,
      .blockDimX = launch->threads,
      .blockDimY = 1,
      .blockDimZ = 1,
      .sharedMemBytes = launch->shared_bytes,
      .hStream = stream,
      .attrs = attributes,
      .numAttrs = attribute_count,
  };
  // A struct's offset among the parameters differs between architectures, so the driver places it.
  void* parameters[] = {arguments};
  return tw_driver.cuLaunchKernelEx(&config, (CUfunction)launch->kernel, parameters, NULL);
}

// Walks the batch axes from this one on.
static int launch_along(const tw_plan* plan, uint32_t axis, const uint64_t* slots, CUstream stream) {
  if (axis == plan->repeats.count) {
    const tw_launch* launches = ITEMS(tw_launch, plan, plan->launches);
    for (uint32_t i = 0; i < plan->launches.count; ++i) TRY(launch_one(plan, &launches[i], slots, stream));
    return CUDA_SUCCESS;
  }
  const tw_repeat* repeat = &ITEMS(tw_repeat, plan, plan->repeats)[axis];
  for (int64_t point = 0; point < repeat->count; ++point) {
    uint64_t moved[TW_MAX_SLOTS];
    for (uint32_t i = 0; i < plan->slots.count; ++i) moved[i] = slots[i] + point * repeat->strides[i];
    TRY(launch_along(plan, axis + 1, moved, stream));
  }
  return CUDA_SUCCESS;
}

static int launch_all(const tw_plan* plan, const uint64_t* slots, CUstream stream, CUcontext context) {
  if (context != plan->primary_context) {
    CUdevice device;
    TRY(tw_driver.cuCtxGetDevice(&device));
    if (device != plan->device) return TW_STREAM_ON_OTHER_DEVICE;
  }
  return launch_along(plan, 0, slots, stream);
}

int tw_run(const void* image, const char* addresses, uint64_t stream_handle, bool disjoint) {
  const tw_plan* plan = image;
  uint64_t slots[TW_MAX_SLOTS];
  memcpy(slots, addresses, plan->slots.count * sizeof *slots);
  if (!disjoint && may_overlap(plan, slots)) return TW_MAY_OVERLAP;

  const CUstream stream = (CUstream)stream_handle;
  CUcontext context = plan->primary_context, current;
  if (!is_default_stream(stream)) TRY(tw_driver.cuStreamGetCtx(stream, &context));
  TRY(tw_driver.cuCtxGetCurrent(&current));
  if (current == context) return launch_all(plan, slots, stream, context);

  TRY(tw_driver.cuCtxPushCurrent_v2(context));
  const int launched = launch_all(plan, slots, stream, context);
  const int restored = tw_driver.cuCtxPopCurrent_v2(&context);
  return launched != CUDA_SUCCESS ? launched : restored;
}
