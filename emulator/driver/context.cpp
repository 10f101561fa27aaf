#include "driver/context.h"

#include "driver/driver.h"

namespace emulator::driver {

CUmemoryPool Device::create_pool(uint64_t max_bytes) {
  return state().pools.add(&pools.emplace_back(*this, max_bytes));
}

void Device::take(uint64_t bytes) {
  if (bytes > free_bytes()) reclaim();
  require(bytes <= free_bytes(), CUDA_ERROR_OUT_OF_MEMORY);
  allocated_bytes += bytes;
}

void Device::reclaim() {
  state().work.complete_all();
  for (Pool& pool : pools) pool.trim_to(0);
}

void Device::trim_pools() {
  for (Pool& pool : pools) pool.trim_to(pool.release_threshold);
}

void Context::require_usable() const {
  require(active, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context was destroyed, reset or never retained");
  require(fault == CUDA_SUCCESS, fault);
}

void Context::destroy() {
  Driver& driver = state();
  abandon_captures(*this);
  driver.work.complete_all(this);

  const auto owned = [this](const auto& object) { return object.context == this; };
  driver.streams.remove_if(owned);
  driver.events.remove_if(owned);
  driver.modules.remove_if(owned);
  driver.functions.remove_if(owned);
  driver.memory.release_all(*this);
  per_thread_streams.clear();
  fault = CUDA_SUCCESS;
  active = false;
}

Context& create_context(Device& device) {
  const CUcontext handle = state().contexts.add({});
  Context& context = state().contexts[handle];
  context.device = &device;
  context.handle = handle;
  context.legacy_stream.context = &context;
  return context;
}

std::vector<Context*>& context_stack() {
  // Never destroyed: a client's static destructors run after the main thread's thread-local ones.
  thread_local auto& stack = *new std::vector<Context*>;
  return stack;
}

Context& current_context() {
  require(!context_stack().empty(), CUDA_ERROR_INVALID_CONTEXT);
  Context& context = *context_stack().back();
  context.require_usable();
  return context;
}

}  // namespace emulator::driver
