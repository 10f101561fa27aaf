// Checking a launch against the device's and the kernel's limits, and handing it to the machine.
#include <algorithm>
#include <cstring>
#include <span>

#include "driver/driver.h"

using namespace emulator;
using namespace emulator::driver;

namespace {

constexpr size_t kRecordedLaunches = 1024;
constexpr uint64_t kPortableClusterBlocks = 8, kMaxClusterBlocks = 16;

// Prints as 2x1x1.
struct Shape {
  const Dim3& sides;
};
std::ostream& operator<<(std::ostream& out, Shape shape) {
  return out << shape.sides[0] << "x" << shape.sides[1] << "x" << shape.sides[2];
}

bool within(const Dim3& size, const Dim3& limit) {
  return std::ranges::equal(size, limit,
                            [](uint32_t side, uint32_t most) { return side >= 1 && side <= most; });
}

struct LaunchAttributes {
  std::optional<Dim3> cluster;
  bool programmatic = false;
};

LaunchAttributes read_attributes(const CUlaunchConfig& config) {
  require_value(config.attrs || config.numAttrs == 0, "the launch attributes are null");
  LaunchAttributes attributes;
  for (const auto& [id, padding, value] : std::span(config.attrs, config.numAttrs)) {
    switch (id) {
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        attributes.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
        break;
      case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
        attributes.programmatic = value.programmaticStreamSerializationAllowed;
        break;
      case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
        require(!value.cooperative, CUDA_ERROR_NOT_SUPPORTED, "cooperative launches are not emulated");
        break;
      // Hints, which cannot change a result.
      case CU_LAUNCH_ATTRIBUTE_IGNORE:
      case CU_LAUNCH_ATTRIBUTE_PRIORITY:
      case CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW:
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
      case CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: break;
      default: fail(CUDA_ERROR_NOT_SUPPORTED, "launch attribute ", id, " is not emulated");
    }
  }
  return attributes;
}

void check_block(const Function& function, const Dim3& block) {
  const Kernel& kernel = *function.code.kernel;
  require_value(within(block, kMaxBlock) && volume(block) <= kMaxBlockThreads, kernel.name, ": the block is ",
                Shape{block}, "; it must be within ", Shape{kMaxBlock}, " and have 1 to 1024 threads");
  if (kernel.required_block) {
    require_value(block == *kernel.required_block, kernel.name, ": the block is ", Shape{block},
                  "; the kernel requires ", Shape{*kernel.required_block});
  }
  if (kernel.max_block) {
    require_value(volume(block) <= volume(*kernel.max_block), kernel.name, ": the block has ", volume(block),
                  " threads; the kernel's launch bounds allow ", volume(*kernel.max_block));
  }
}

std::optional<Dim3> choose_cluster(const Function& function, const std::optional<Dim3>& asked) {
  constexpr CUresult kInvalid = CUDA_ERROR_INVALID_CLUSTER_SIZE;
  const std::string& name = function.code.kernel->name;
  const std::optional<Dim3> required = function.required_cluster();
  if (!asked && !required) return std::nullopt;
  const Dim3 cluster = asked ? *asked : *required;
  if (required) {
    require(cluster == *required, kInvalid, name, ": the cluster is ", Shape{cluster},
            "; the kernel requires ", Shape{*required});
  }

  uint32_t most = kPortableClusterBlocks;
  if (function.gpu().major < 9) {
    most = 1;
  } else if (function.gpu().major <= 10 &&
             function.get(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)) {
    most = kMaxClusterBlocks;
  }
  require(within(cluster, {most, most, most}) && volume(cluster) <= most, kInvalid, name, ": the cluster is ",
          Shape{cluster}, "; it must have 1 to ", most, " blocks");
  return cluster;
}

void check_launch(const Function& function, const Launch& launch) {
  const std::string& name = launch.kernel->name;
  require_value(within(launch.grid, kMaxGrid), name, ": the grid is ", Shape{launch.grid},
                "; it must be within ", Shape{kMaxGrid}, " and not empty");
  check_block(function, launch.block);
  const int most_threads = threads_that_fit(launch.registers_per_thread);
  require(std::cmp_less_equal(volume(launch.block), most_threads), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, name,
          ": at ", launch.registers_per_thread, " registers each, a block can have ", most_threads,
          " threads");

  const int shared_limit = function.get(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  require_value(std::cmp_less_equal(launch.dynamic_shared_bytes, shared_limit), name,
                ": the launch asks for ", launch.dynamic_shared_bytes,
                " bytes of dynamic shared memory; the kernel has opted in to ", shared_limit);

  if (volume(launch.cluster) == 1) return;
  for (int axis = 0; axis < 3; ++axis) {
    require(launch.grid[axis] % launch.cluster[axis] == 0, CUDA_ERROR_INVALID_CLUSTER_SIZE, name,
            ": the grid ", Shape{launch.grid}, " is not made of whole clusters of ", Shape{launch.cluster});
  }
  require(
      function.resident_clusters(volume(launch.block), launch.dynamic_shared_bytes, volume(launch.cluster)),
      CUDA_ERROR_INVALID_CLUSTER_SIZE, name, ": the GPU cannot hold a cluster of ", Shape{launch.cluster});
}

std::span<const uint8_t> packed_parameters(void** extra) {
  const uint8_t* buffer = nullptr;
  size_t bytes = 0;
  for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) {
      buffer = static_cast<const uint8_t*>(extra[1]);
    } else {
      require_value(extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE, "unknown entry in `extra`");
      bytes = deref(static_cast<size_t*>(extra[1]));
    }
  }
  return {buffer, buffer ? bytes : 0};
}

std::vector<uint8_t> copy_parameters(const Kernel& kernel, void** pointers, void** extra) {
  require_value(!pointers || !extra, "parameters are given both as pointers and as a buffer");
  std::vector<uint8_t> bytes(kernel.parameter_bytes);
  const std::span<const uint8_t> buffer = extra ? packed_parameters(extra) : std::span<const uint8_t>();
  for (size_t index = 0; index < kernel.parameters.size(); ++index) {
    const auto [offset, size] = kernel.parameters[index];
    const void* value = pointers ? pointers[index] : nullptr;
    if (offset + size <= buffer.size()) value = &buffer[offset];
    require_value(value != nullptr, kernel.name, ": parameter ", index, " is missing");
    std::memcpy(bytes.data() + offset, value, size);
  }
  return bytes;
}

void execute(const Context& context, const Code& code, const Launch& launch) {
  if (context.fault != CUDA_SUCCESS) return;
  Driver& driver = state();
  std::unique_ptr<const Counters> counters;
  if (driver.options.execute) {
    ContextMemory memory(context);
    counters = std::make_unique<Counters>(run(launch, context.device->gpu, driver.options, memory));
  }
  if (driver.launches.size() == kRecordedLaunches) driver.launches.pop_front();
  driver.launches.push_back({code.kernel, launch.grid, launch.block, launch.cluster,
                             launch.dynamic_shared_bytes, launch.programmatic, std::move(counters)});
}

void launch_kernel(const CUlaunchConfig& config, CUfunction handle, void** pointers, void** extra) {
  Stream& stream = find_stream(config.hStream);
  const Context& context = *stream.context;
  const Function& function = find_function(handle, *stream.context);
  const bool context_free = state().kernels.find(reinterpret_cast<CUkernel>(handle));
  require(context_free || &current_context() == &context, CUDA_ERROR_INVALID_HANDLE,
          "a CUfunction can be launched only while its context is current");

  const LaunchAttributes attributes = read_attributes(config);
  Launch launch;
  launch.kernel = function.code.kernel.get();
  launch.grid = {config.gridDimX, config.gridDimY, config.gridDimZ};
  launch.block = {config.blockDimX, config.blockDimY, config.blockDimZ};
  launch.cluster = choose_cluster(function, attributes.cluster).value_or(Dim3{1, 1, 1});
  launch.dynamic_shared_bytes = config.sharedMemBytes;
  launch.registers_per_thread = function.code.registers;
  launch.programmatic = attributes.programmatic && function.gpu().major >= 9;
  check_launch(function, launch);
  launch.parameters = copy_parameters(*launch.kernel, pointers, extra);

  // A launch that will not run needs no place in a stream, which keeps the emulator out of timings of the
  // host.
  if (!state().options.execute && state().captures.empty()) return execute(context, function.code, launch);
  stream.submit(
      [&context, code = function.code, launch = std::move(launch)] { execute(context, code, launch); });
}

}  // namespace

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  return api([&] { launch_kernel(deref(config), function, parameters, extra); });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  const CUlaunchConfig config{grid_x,  grid_y,       grid_z, block_x, block_y,
                              block_z, shared_bytes, stream, nullptr, 0};
  return api([&] { launch_kernel(config, function, parameters, extra); });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
  return api([&] {
    require_value(threads > 0, "a block cannot be empty");
    deref(blocks) = find_function(function, current_context()).resident_blocks(threads, shared_bytes);
  });
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction handle, const CUlaunchConfig* config) {
  return api([&] {
    const Function& function = find_function(handle, *find_stream(deref(config).hStream).context);
    const Dim3 block{config->blockDimX, config->blockDimY, config->blockDimZ};
    check_block(function, block);
    const std::optional<Dim3> cluster = choose_cluster(function, read_attributes(*config).cluster);
    require(cluster.has_value(), CUDA_ERROR_INVALID_CLUSTER_SIZE,
            "neither kernel nor launch names a cluster");
    deref(clusters) = function.resident_clusters(volume(block), config->sharedMemBytes, volume(*cluster));
  });
}
