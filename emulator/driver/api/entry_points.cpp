// Finding entry points by name and version, and their twins for per-thread default streams.
#include <cudaTypedefs.h>

#include <string_view>

#include "driver/api/versions.h"
#include "driver/driver.h"
#include "driver/environment.h"

using namespace emulator::driver;

namespace {

template <auto entry>
struct PerThread;

template <typename... Arguments, CUresult (*entry)(Arguments...)>
struct PerThread<entry> {
  static CUresult call(Arguments... arguments) {
    null_stream_is_per_thread() = true;
    const CUresult result = entry(arguments...);
    null_stream_is_per_thread() = false;
    return result;
  }
};

struct EntryPoint {
  std::string_view name;
  int version;
  void* function = nullptr;
  void* per_thread = nullptr;
};

// Naming the type has the compiler check each signature against cudaTypedefs.h.
template <typename Pointer>
void* address(Pointer function) {
  return reinterpret_cast<void*>(function);
}

// Versions of one name are in rising order.
const EntryPoint kEntryPoints[] = {
#define ENTRY(name, version, symbol) {#name, version, address<PFN_##name##_v##version>(symbol)},
#define STREAM_ENTRY(name, version, symbol, suffix) \
  {#name, version, address<PFN_##name##_v##version>(symbol), address(PerThread<symbol>::call)},
#define NOT_EMULATED(name, version) {#name, version},
#include "driver/api/entry_points.inc"
#undef ENTRY
#undef STREAM_ENTRY
#undef NOT_EMULATED
};

}  // namespace

// Exports each twin under its own symbol, for programs compiled with per-thread default streams. An indirect
// function is the only way to give a template's instance a C name without spelling out its parameters.
extern "C" {
#define ENTRY(name, version, symbol)
#define NOT_EMULATED(name, version)
#define STREAM_ENTRY(name, version, symbol, suffix)                               \
  static decltype(&symbol) resolve_##symbol() { return PerThread<symbol>::call; } \
  [[gnu::ifunc("resolve_" #symbol)]] decltype(symbol) symbol##suffix;
#include "driver/api/entry_points.inc"
}

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  return guarded([&] {
    deref(function) = nullptr;
    require_value(name && flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM,
                  "a null name, or unknown flags");
    require_value(version <= version_from_environment());

    bool known = false;
    for (const EntryPoint& entry : kEntryPoints) {
      if (entry.name != name) continue;
      known = true;
      if (entry.version > version) continue;
      const bool per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM && entry.per_thread;
      *function = per_thread ? entry.per_thread : entry.function;
    }
    if (!status) return;
    *status = known ? CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    if (*function) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  });
}

// The driver's undocumented interfaces. NVRTC asks for one without checking that this symbol exists, and
// does without when it is refused.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  if (table) *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}
