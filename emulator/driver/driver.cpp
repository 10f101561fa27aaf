#include "driver/driver.h"

#include <pthread.h>

#include "driver/environment.h"

namespace emulator::driver {
namespace {

std::mutex mutex;
Driver* instance = nullptr;  // never destroyed: clients call the driver even as the process exits
bool forked = false;

std::unique_lock<std::mutex> lock_unless_forked() {
  // Checked first, because the thread that held the lock at the fork does not exist here.
  require(!forked, CUDA_ERROR_NOT_INITIALIZED);
  return std::unique_lock(mutex);
}

}  // namespace

Device& Driver::device(CUdevice ordinal) {
  require(ordinal >= 0 && std::cmp_less(ordinal, devices.size()), CUDA_ERROR_INVALID_DEVICE);
  return devices[ordinal];
}

void initialise() {
  const auto lock = lock_unless_forked();
  if (instance) return;
  const int version = version_from_environment();
  const Options options = options_from_environment();
  const std::vector<Gpu> gpus = gpus_from_environment();
  require(!gpus.empty(), CUDA_ERROR_NO_DEVICE);

  instance = new Driver;
  instance->version = version;
  instance->options = options;
  for (const Gpu& gpu : gpus) {
    instance->devices.push_back({static_cast<CUdevice>(instance->devices.size()), gpu});
    Device& device = instance->devices.back();
    device.primary = create_context(device).handle;
    device.default_pool = device.create_pool();
  }
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

std::unique_lock<std::mutex> enter() {
  auto lock = lock_unless_forked();
  require(instance != nullptr, CUDA_ERROR_NOT_INITIALIZED);
  return lock;
}

Driver& state() { return *instance; }

}  // namespace emulator::driver
