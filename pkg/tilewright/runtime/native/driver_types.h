// The part of the driver's ABI that an export needs. It takes the place of cuda.h there, so that no toolkit
// is needed. A test compares every size, offset and value with that header's.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef int CUdevice;
typedef uint32_t cuuint32_t;
typedef uint64_t cuuint64_t, CUdeviceptr;
typedef unsigned CUresult, CUdevice_attribute, CUfunction_attribute, CUjit_option, CUlibraryOption;
typedef unsigned CUstreamCaptureMode, CUtensorMapDataType, CUtensorMapInterleave, CUtensorMapSwizzle;
typedef unsigned CUtensorMapL2promotion, CUtensorMapFloatOOBfill;
typedef void *CUcontext, *CUstream, *CUlibrary, *CUkernel, *CUfunction;
typedef struct tensor_map CUtensorMap;

#define CU_STREAM_LEGACY ((CUstream)1)
#define CU_STREAM_PER_THREAD ((CUstream)2)

enum {
  CUDA_SUCCESS = 0,
  CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER = 36,
  CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
  CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
  CU_STREAM_CAPTURE_MODE_RELAXED = 2,
};

typedef struct {
  unsigned id;
  union {
    struct {
      unsigned x, y, z;
    } clusterDim;
    int programmaticStreamSerializationAllowed;
    uint64_t room[8];
  } value;
} CUlaunchAttribute;

typedef struct {
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  CUstream hStream;
  CUlaunchAttribute* attrs;
  unsigned numAttrs;
} CUlaunchConfig;

// Only its type is used.
CUresult cuTensorMapEncodeIm2colWide(CUtensorMap*, unsigned, cuuint32_t, void*, const cuuint64_t*,
                                     const cuuint64_t*, int, int, cuuint32_t, cuuint32_t, const cuuint32_t*,
                                     unsigned, unsigned, unsigned, unsigned, unsigned);
