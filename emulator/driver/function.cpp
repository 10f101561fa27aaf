#include "driver/function.h"

#include <algorithm>

#include "driver/driver.h"

namespace emulator::driver {
namespace {

uint64_t round_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

// Each quarter of an SM has its own registers, and gives them to a warp in units of 8 a thread.
int warps_that_fit(uint32_t registers_per_thread) {
  const uint64_t per_warp = round_up(std::max(registers_per_thread, 1u), 8) * kWarpThreads;
  return kRegistersPerSm / 4 / per_warp * 4;
}

}  // namespace

int max_blocks_per_sm(const Gpu& gpu) { return gpu.threads_per_sm / 64; }

int threads_that_fit(uint32_t registers_per_thread) {
  return std::min(kMaxBlockThreads, warps_that_fit(registers_per_thread) * kWarpThreads);
}

CUfunction LibraryKernel::function_in(Context& context) {
  CUfunction& handle = functions[&context];
  if (!state().functions.find(handle)) {
    image->require_runs_on(context.device->gpu);
    handle = state().functions.add({&context, image, code, &attributes[context.device->ordinal]});
  }
  return handle;
}

Function& find_function(CUfunction handle, Context& context) {
  if (LibraryKernel* kernel = state().kernels.find(reinterpret_cast<CUkernel>(handle))) {
    handle = kernel->function_in(context);
  }
  Function& function = state().functions[handle];
  require(function.context == &context, CUDA_ERROR_INVALID_HANDLE, function.code.kernel->name,
          " was loaded in another context");
  return function;
}

const Gpu& Function::gpu() const { return context->device->gpu; }

int Function::get(CUfunction_attribute attribute) const {
  if (attributes.contains(attribute)) return attributes.at(attribute);
  if (inherited && inherited->contains(attribute)) return inherited->at(attribute);

  const Kernel& kernel = *code.kernel;
  const Dim3 cluster = kernel.required_cluster.value_or(Dim3{});
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: {
      const Dim3 bound = kernel.required_block.value_or(kernel.max_block.value_or(kMaxBlock));
      return std::min<uint64_t>(volume(bound), threads_that_fit(code.registers));
    }
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return kernel.static_shared_bytes;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return code.registers;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return image->architecture();
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return kSharedBytesWithoutOptIn - static_cast<int>(kernel.static_shared_bytes);
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: return CU_SHAREDMEM_CARVEOUT_DEFAULT;
    case CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET: return kernel.required_cluster.has_value();
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH: return cluster[0];
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT: return cluster[1];
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH: return cluster[2];
    case CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES:
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
    case CU_FUNC_ATTRIBUTE_CACHE_MODE_CA:
    case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
    case CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE: return 0;
    default: fail(CUDA_ERROR_INVALID_VALUE);
  }
}

void Function::set(CUfunction_attribute attribute, int value) {
  const Kernel& kernel = *code.kernel;
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: {
      const int64_t most = int64_t{gpu().shared_bytes_per_block} - kernel.static_shared_bytes;
      require_value(value >= 0 && value <= most, kernel.name, " asks for ", value,
                    " bytes of dynamic shared memory; it can have ", most);
      break;
    }
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
      require_value(value >= -1 && value <= 100, "the carveout is ", value, "; it is a percentage, or -1");
      break;
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH:
      require(!kernel.required_cluster, CUDA_ERROR_NOT_PERMITTED, kernel.name,
              " was compiled for its cluster");
      require_value(value >= 0, "a cluster's side cannot be negative");
      break;
    case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
    case CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE: break;
    default: fail(CUDA_ERROR_INVALID_VALUE);  // read-only, or newer than this driver
  }
  attributes[attribute] = value;
}

std::optional<Dim3> Function::required_cluster() const {
  const Dim3 cluster{static_cast<uint32_t>(get(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)),
                     static_cast<uint32_t>(get(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT)),
                     static_cast<uint32_t>(get(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH))};
  if (cluster == Dim3{}) return std::nullopt;
  return cluster;
}

int Function::resident_blocks(uint64_t threads, uint64_t dynamic_shared_bytes) const {
  const int64_t dynamic_limit = get(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  if (threads > kMaxBlockThreads || std::cmp_greater(dynamic_shared_bytes, dynamic_limit)) return 0;
  const uint64_t warps = round_up(threads, kWarpThreads) / kWarpThreads;
  const uint64_t shared_bytes =
      round_up(kReservedSharedBytes + code.kernel->static_shared_bytes + dynamic_shared_bytes, 128);
  return std::min<uint64_t>({static_cast<uint64_t>(max_blocks_per_sm(gpu())),
                             gpu().threads_per_sm / kWarpThreads / warps,
                             warps_that_fit(code.registers) / warps,
                             (gpu().shared_bytes_per_block + kReservedSharedBytes) / shared_bytes});
}

int Function::resident_clusters(uint64_t threads, uint64_t dynamic_shared_bytes,
                                uint64_t cluster_blocks) const {
  const int blocks_per_sm = resident_blocks(threads, dynamic_shared_bytes);
  int clusters = 0;
  for (const int sms : gpu().gpc_sms) clusters += sms * blocks_per_sm / cluster_blocks;
  return clusters;
}

}  // namespace emulator::driver
