// A libcudart.so.13 for the emulator: the public runtime API, as far as PyTorch needs it, on the driver API.
// NVIDIA's runtime cannot start there, because it uses tables that the driver keeps private.
// The two APIs number their errors, attributes and flags alike, and share their handles.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdio.h>

enum { kMaxDevices = 64 };

static _Thread_local cudaError_t last_error;

static cudaError_t remember(CUresult status) {
  if (status != CUDA_SUCCESS && status != CUDA_ERROR_NOT_READY) last_error = (cudaError_t)status;
  return (cudaError_t)status;
}

static CUresult use_primary_context(int device) {
  static _Atomic(CUcontext) retained[kMaxDevices];
  if (device < 0 || device >= kMaxDevices) return CUDA_ERROR_INVALID_DEVICE;
  CUcontext context = retained[device];
  const CUresult status = context ? CUDA_SUCCESS : cuDevicePrimaryCtxRetain(&context, device);
  return status ?: cuCtxSetCurrent(retained[device] = context);
}

// A thread that has no current context gets device 0's.
static CUresult enter_context(void) {
  CUcontext current = NULL;
  return cuCtxGetCurrent(&current) ?: current ? CUDA_SUCCESS : use_primary_context(0);
}

#define WITH_DRIVER(call) remember(cuInit(0) ?: (call))
#define IN_CONTEXT(call) WITH_DRIVER(enter_context() ?: (call))

// Errors and versions

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorName(cudaError_t error) {
  const char* name;
  return cuGetErrorName((CUresult)error, &name) ? "unrecognized error code" : name;
}

const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaDriverGetVersion(int* version) { return remember(cuDriverGetVersion(version)); }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult* result) {
  return WITH_DRIVER(
      cuGetProcAddress(name, function, version, flags, (CUdriverProcAddressQueryResult*)result));
}

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return WITH_DRIVER(cuDeviceGetCount(count)); }

cudaError_t cudaSetDevice(int device) { return WITH_DRIVER(use_primary_context(device)); }

// Asking makes no context.
cudaError_t cudaGetDevice(int* device) {
  CUcontext current = NULL;
  *device = 0;
  return WITH_DRIVER(cuCtxGetCurrent(&current) ?: current ? cuCtxGetDevice(device) : CUDA_SUCCESS);
}

cudaError_t cudaDeviceSynchronize(void) { return IN_CONTEXT(cuCtxSynchronize()); }

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return WITH_DRIVER(cuDeviceCanAccessPeer(can, device, peer));
}

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int device) {
  return WITH_DRIVER(cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device));
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){0};
  cudaError_t error = WITH_DRIVER(cuDeviceGetName(properties->name, sizeof properties->name, device)
                                      ?: cuDeviceTotalMem(&properties->totalGlobalMem, device));
  int value = 0;
#define READ(field, attribute)                                                     \
  error = error ?: cudaDeviceGetAttribute(&value, cudaDevAttr##attribute, device); \
  properties->field = value
  READ(major, ComputeCapabilityMajor);
  READ(minor, ComputeCapabilityMinor);
  READ(multiProcessorCount, MultiProcessorCount);
  READ(warpSize, WarpSize);
  READ(unifiedAddressing, UnifiedAddressing);
  READ(l2CacheSize, L2CacheSize);
  READ(maxThreadsPerBlock, MaxThreadsPerBlock);
  READ(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor);
  READ(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor);
  READ(regsPerBlock, MaxRegistersPerBlock);
  READ(regsPerMultiprocessor, MaxRegistersPerMultiprocessor);
  READ(sharedMemPerBlock, MaxSharedMemoryPerBlock);
  READ(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
  READ(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor);
  for (int axis = 0; axis < 3; ++axis) {
    READ(maxThreadsDim[axis], MaxBlockDimX + axis);
    READ(maxGridSize[axis], MaxGridDimX + axis);
  }
#undef READ
  return error;
}

// Memory. Addresses are unified, so a copy needs no direction.

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return IN_CONTEXT(cuMemAlloc((CUdeviceptr*)pointer, size));
}

cudaError_t cudaFree(void* pointer) { return IN_CONTEXT(cuMemFree((CUdeviceptr)pointer)); }

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  return IN_CONTEXT(cuMemHostAlloc(pointer, size, flags));
}

cudaError_t cudaFreeHost(void* pointer) { return IN_CONTEXT(cuMemFreeHost(pointer)); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return IN_CONTEXT(cuMemGetInfo(free, total)); }

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t stream) {
  return IN_CONTEXT(cuMemsetD8Async((CUdeviceptr)pointer, value, size, stream));
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, enum cudaMemcpyKind kind) {
  return IN_CONTEXT(cuMemcpy((CUdeviceptr)to, (CUdeviceptr)from, size));
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return IN_CONTEXT(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, size, stream));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* pointer) {
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                 CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER};
  void* answers[] = {&attributes->type, &attributes->device, &attributes->devicePointer,
                     &attributes->hostPointer};
  return WITH_DRIVER(
      cuPointerGetAttributes(sizeof asked / sizeof *asked, asked, answers, (CUdeviceptr)pointer));
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return IN_CONTEXT(cuCtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return IN_CONTEXT(cuStreamCreateWithPriority(stream, flags, priority));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return IN_CONTEXT(cuStreamCreate(stream, flags));
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return IN_CONTEXT(cuStreamDestroy(stream)); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return IN_CONTEXT(cuStreamGetPriority(stream, priority));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return IN_CONTEXT(cuStreamQuery(stream)); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return IN_CONTEXT(cuStreamSynchronize(stream)); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return IN_CONTEXT(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return IN_CONTEXT(cuEventCreate(event, flags));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return IN_CONTEXT(cuEventDestroy(event)); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return IN_CONTEXT(cuEventRecord(event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return flags ? remember(CUDA_ERROR_NOT_SUPPORTED) : cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return IN_CONTEXT(cuEventQuery(event)); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return IN_CONTEXT(cuEventSynchronize(event)); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return IN_CONTEXT(cuEventElapsedTime(milliseconds, start, end));
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode* mode) {
  return WITH_DRIVER(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode*)mode));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  return IN_CONTEXT(cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  return IN_CONTEXT(cuStreamIsCapturing(stream, (CUstreamCaptureStatus*)status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  return IN_CONTEXT(cuStreamGetCaptureInfo(stream, (CUstreamCaptureStatus*)status, (cuuint64_t*)id, graph,
                                           nodes, (const CUgraphEdgeData**)edges, count));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return IN_CONTEXT(cuStreamEndCapture(stream, graph));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return IN_CONTEXT(cuGraphGetNodes(graph, nodes, count));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return IN_CONTEXT(cuGraphInstantiateWithFlags(executable, graph, flags));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return IN_CONTEXT(cuGraphLaunch(executable, stream));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return IN_CONTEXT(cuGraphDestroy(graph)); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return IN_CONTEXT(cuGraphExecDestroy(executable));
}

// A library registers its kernels as it loads. They are machine code without PTX, so none can be launched.

void** __cudaRegisterFatBinary(void* binary) { return binary; }
void __cudaRegisterFatBinaryEnd(void** binary) {}
void __cudaUnregisterFatBinary(void** binary) {}
void __cudaRegisterFunction(void** binary, ...) {}
void __cudaRegisterVar(void** binary, ...) {}

// Every other function of NVIDIA's library ends here: see cudart_missing.c.
cudaError_t refuse(const char* function) {
  fprintf(stderr, "emulator: %s is not emulated\n", function);
  return remember(CUDA_ERROR_NOT_SUPPORTED);
}
