#include "driver/image.h"

#include <cstdio>
#include <cstring>

#include "driver/cubin.h"
#include "driver/driver.h"

namespace emulator::driver {
namespace {

bool is_fatbin(const char* data) {
  constexpr char kMagic[] = "\x50\xed\x55\xba", kWrapperMagic[] = "\xb1\x43\x62\x46";
  return std::strncmp(data, kMagic, 4) == 0 || std::strncmp(data, kWrapperMagic, 4) == 0;
}

}  // namespace

Image::Image(const void* data) {
  const char* text = &deref(static_cast<const char*>(data));
  require(!is_fatbin(text), CUDA_ERROR_NOT_SUPPORTED, "fat binaries are not emulated; load a cubin or PTX");
  is_cubin_ = is_cubin(data);
  if (is_cubin_) {
    Cubin cubin = read_cubin(data);
    const int driver_major = state().version / 1000;
    require(cubin.toolkit_major <= driver_major, CUDA_ERROR_INVALID_IMAGE, "the cubin is from CUDA ",
            cubin.toolkit_major, " and the driver is for CUDA ", driver_major);
    module_ = std::make_shared<Module>(parse_module(cubin.ptx));
    registers_ = std::move(cubin.registers);
  } else {
    module_ = std::make_shared<Module>(parse_module(text));
  }
  require(std::sscanf(module_->target.c_str(), "sm_%4d", &architecture_) == 1, CUDA_ERROR_INVALID_PTX,
          "the target '", module_->target, "' is not an architecture");
}

void Image::require_runs_on(const Gpu& gpu) const {
  const int capability = 10 * gpu.major + gpu.minor;
  const char suffix = module_->target.back();
  bool runs = capability >= architecture_;
  if (is_cubin_ || suffix == 'f') runs = runs && gpu.major == architecture_ / 10;
  if (suffix == 'a') runs = capability == architecture_;
  require(runs, is_cubin_ ? CUDA_ERROR_NO_BINARY_FOR_GPU : CUDA_ERROR_INVALID_PTX, "code for ",
          module_->target, " does not run on compute capability ", gpu.major, ".", gpu.minor);
}

Code Image::code(const char* name) const {
  for (const Kernel& kernel : module_->kernels) {
    if (kernel.name != &deref(name)) continue;
    const auto count = registers_.find(kernel.name);
    return {{module_, &kernel}, count == registers_.end() ? 0 : count->second};
  }
  fail(CUDA_ERROR_NOT_FOUND);
}

}  // namespace emulator::driver
