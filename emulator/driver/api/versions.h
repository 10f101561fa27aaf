#pragma once

#include <cuda.h>

// cuda.h renames most calls to their newest version by macro, and the emulator defines them under those
// names. These are the calls of which it defines older versions too.
#undef cuCtxCreate
#undef cuDeviceGetUuid
#undef cuEventElapsedTime

extern "C" {
CUresult cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice device);
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device);
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end);
}
