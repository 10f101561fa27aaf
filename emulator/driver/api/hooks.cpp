// What tests can ask of the emulator beyond the driver API. emulator/api.py wraps these.
#include <ranges>

#include "driver/driver.h"
#include "driver/environment.h"

using namespace emulator;
using namespace emulator::driver;

namespace {

// Valid until this thread's next call of a hook.
const char* lend(std::string text) {
  thread_local std::string lent;
  lent = std::move(text);
  return lent.c_str();
}

// Kernel names and modes hold nothing that JSON would escape.
std::string json(const std::string& text) { return '"' + text + '"'; }
std::string json(uint64_t number) { return std::to_string(number); }
std::string json(const LaunchRecord& launch);

template <typename Range>
std::string json_list(const Range& items) {
  std::string list;
  for (const auto& item : items) list.append(list.empty() ? "" : ", ").append(json(item));
  return "[" + list + "]";
}

std::string json(const LaunchRecord& launch) {
  const Counters none;
  const Counters& counters = launch.counters ? *launch.counters : none;
  const auto by_block = [&](uint64_t BlockCounters::* counter) {
    return json_list(counters.by_block | std::views::transform(counter));
  };
  const auto total = [&](uint64_t BlockCounters::* counter) {
    uint64_t sum = 0;
    for (const BlockCounters& block : counters.by_block) sum += block.*counter;
    return json(sum);
  };
  const std::pair<std::string, std::string> fields[] = {
      {"kernel", json(launch.kernel->name)},
      {"grid", json_list(launch.grid)},
      {"block", json_list(launch.block)},
      {"cluster", json_list(launch.cluster)},
      {"dynamic_shared_bytes", json(launch.dynamic_shared_bytes)},
      {"programmatic", launch.programmatic ? "true" : "false"},
      {"warp_instructions", json(counters.warp_instructions)},
      {"tensor_flops", total(&BlockCounters::tensor_flops)},
      {"global_bytes_read", total(&BlockCounters::global_bytes_read)},
      {"global_bytes_written", json(counters.global_bytes_written)},
      {"exponentials", json(counters.exponentials)},
      {"exponentials_during_mma", json(counters.exponentials_during_mma)},
      {"tensor_memory_loads", json(counters.tensor_memory_loads)},
      {"tensor_memory_loads_during_mma", json(counters.tensor_memory_loads_during_mma)},
      {"bank_conflicts", json(counters.bank_conflicts)},
      {"tensor_flops_by_block", by_block(&BlockCounters::tensor_flops)},
      {"global_bytes_read_by_block", by_block(&BlockCounters::global_bytes_read)},
      {"bytes_prefetched_before_wait_by_block", by_block(&BlockCounters::bytes_prefetched_before_wait)},
      {"modes", json_list(counters.modes)},
  };
  std::string object;
  for (const auto& [name, value] : fields)
    object.append(object.empty() ? "" : ", ").append(json(name) + ": " + value);
  return "{" + object + "}";
}

}  // namespace

extern "C" {

// Runs all pending work, then gives the most recent launches as a JSON list and forgets them.
CUresult emulatorTakeLaunches(const char** launches) {
  return api([&] {
    state().work.complete_all();
    deref(launches) = lend(json_list(state().launches));
    state().launches.clear();
  });
}

// The values of EMULATOR_SCHEDULE, EMULATOR_CHECKS, EMULATOR_EXECUTE and EMULATOR_APPROX, separated by
// spaces.
CUresult emulatorGetOptions(const char** options) {
  return api([&] { deref(options) = lend(format_options(state().options)); });
}

// Pending work runs first, under the options with which it was submitted.
CUresult emulatorSetOptions(const char* schedule, const char* checks, const char* execute,
                            const char* approx) {
  return api([&] {
    const Options options = parse_options(&deref(schedule), &deref(checks), &deref(execute), &deref(approx));
    state().work.complete_all();
    state().options = options;
  });
}

// Gives the last cause that this thread printed, and lifts the sticky fault of every primary context and of
// the current one, leaving their memory and modules as they are.
CUresult emulatorTakeFault(const char** cause) {
  return api([&] {
    state().work.complete_all();
    deref(cause) = lend(std::exchange(last_cause(), ""));
    for (const Device& device : state().devices) state().contexts[device.primary].fault = CUDA_SUCCESS;
    for (Context* context : context_stack()) context->fault = CUDA_SUCCESS;
  });
}

}  // extern "C"
