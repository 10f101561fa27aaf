// Primary contexts, created contexts, and each thread's stack of them.
#include "driver/api/versions.h"
#include "driver/driver.h"

using namespace emulator::driver;

namespace {

Context& primary_of(CUdevice device) { return state().contexts[state().device(device).primary]; }

// A fault does not stop a client from asking which context or device it is on.
Context& named_or_current(CUcontext handle) {
  if (handle) return state().contexts[handle];
  require(!context_stack().empty(), CUDA_ERROR_INVALID_CONTEXT);
  return *context_stack().back();
}

void require_context_flags(unsigned flags) {
  require_value((flags & ~CU_CTX_FLAGS_MASK) == 0, "unknown context flags");
}

size_t& current_limit(CUlimit limit) {
  auto& limits = current_context().limits;
  require(limits.contains(limit), CUDA_ERROR_UNSUPPORTED_LIMIT);
  return limits[limit];
}

}  // namespace

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return api([&] {
    Context& context = primary_of(device);
    deref(handle) = context.handle;
    context.active = true;
    ++context.device->primary_references;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return api([&] {
    int& references = state().device(device).primary_references;
    require(references > 0, CUDA_ERROR_INVALID_CONTEXT, "the primary context is not retained");
    if (--references == 0) primary_of(device).destroy();
  });
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return api([&] { primary_of(device).destroy(); });
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
  return api([&] {
    require_context_flags(flags);
    primary_of(device).flags = flags;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return api([&] {
    deref(flags) = primary_of(device).flags;
    deref(active) = primary_of(device).active;
  });
}

CUresult cuCtxCreate_v4(CUcontext* handle, CUctxCreateParams* parameters, unsigned flags, CUdevice device) {
  return api([&] {
    require_context_flags(flags);
    require(!parameters || (!parameters->execAffinityParams && !parameters->cigParams),
            CUDA_ERROR_NOT_SUPPORTED, "execution affinity and graphics contexts are not emulated");
    CUcontext& result = deref(handle);
    Context& context = create_context(state().device(device));
    context.flags = flags;
    context.active = true;
    context_stack().push_back(&context);
    result = context.handle;
  });
}

CUresult cuCtxCreate_v2(CUcontext* handle, unsigned flags, CUdevice device) {
  return cuCtxCreate_v4(handle, nullptr, flags, device);
}

CUresult cuCtxDestroy(CUcontext handle) {
  return api([&] {
    Context& context = state().contexts[handle];
    require(context.active && handle != context.device->primary, CUDA_ERROR_INVALID_CONTEXT,
            "the context is a primary one, or was destroyed already");
    context.destroy();
    if (!context_stack().empty() && context_stack().back() == &context) context_stack().pop_back();
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return api([&] { context_stack().push_back(&state().contexts[handle]); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return api([&] {
    const Context& context = named_or_current(nullptr);
    if (handle) *handle = context.handle;
    context_stack().pop_back();
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return api([&] {
    Context* context = handle ? &state().contexts[handle] : nullptr;
    if (!context_stack().empty()) context_stack().pop_back();
    if (context) context_stack().push_back(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return api([&] { deref(handle) = context_stack().empty() ? nullptr : context_stack().back()->handle; });
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext handle) {
  return api([&] {
    const Context& context = named_or_current(handle);
    require(context.active, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    deref(device) = context.device->ordinal;
  });
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuCtxGetDevice_v2(device, nullptr); }

CUresult cuCtxGetFlags(unsigned* flags) {
  return api([&] { deref(flags) = current_context().flags; });
}

CUresult cuCtxGetLimit(size_t* value, CUlimit limit) {
  return api([&] { deref(value) = current_limit(limit); });
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
  return api([&] { current_limit(limit) = value; });
}

CUresult cuCtxSynchronize_v2(CUcontext handle) {
  return api([&] {
    const Context& context = named_or_current(handle);
    forbid_context_wait_in_capture(context);
    state().work.complete_all(&context);
    context.device->trim_pools();
    context.require_usable();
  });
}

CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }
