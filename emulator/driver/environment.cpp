#include "driver/environment.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <optional>

#include "driver/error.h"

namespace emulator::driver {
namespace {

constexpr uint32_t kKiB = 1 << 10, kMiB = 1 << 20;
constexpr uint64_t kGiB = 1 << 30;
constexpr std::string_view kParkedPrefix = "parked:";
constexpr std::array kApproxNames{"exact", "up", "down", "mixed"};  // in the order of Approx

struct Model {
  std::string_view key;
  Gpu gpu;
};

std::vector<Model> models() {
  // GPCs differ from chip to chip, so the driver presents those that every chip of a model has, and the SMs
  // that are left over as pairs. These were measured by SemiAnalysis, with InferenceX's gpc_query.
  const std::vector h100{18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2};
  const std::vector b200{20, 20, 20, 18, 18, 18, 18, 10, 2, 2, 2};
  // name, compute capability, SMs, shared memory a block, L2, memory, threads an SM, GPCs
  return {
      {"a100", {"NVIDIA A100 (emulated)", 8, 0, 108, 163 * kKiB, 40 * kMiB, 80 * kGiB, 2048}},
      {"orin", {"NVIDIA Orin (emulated)", 8, 7, 16, 163 * kKiB, 4 * kMiB, 64 * kGiB, 1536}},
      {"l40s", {"NVIDIA L40S (emulated)", 8, 9, 142, 99 * kKiB, 96 * kMiB, 48 * kGiB, 1536}},
      {"h100", {"NVIDIA H100 (emulated)", 9, 0, 132, 227 * kKiB, 50 * kMiB, 80 * kGiB, 2048, h100}},
      {"b200", {"NVIDIA B200 (emulated)", 10, 0, 148, 227 * kKiB, 126 * kMiB, 180 * kGiB, 2048, b200}},
      {"b300", {"NVIDIA B300 (emulated)", 10, 3, 148, 227 * kKiB, 126 * kMiB, 288 * kGiB, 2048, b200}},
      {"thor", {"NVIDIA Thor (emulated)", 11, 0, 20, 227 * kKiB, 32 * kMiB, 128 * kGiB, 1536}},
      {"rtx5090", {"NVIDIA GeForce RTX 5090 (emulated)", 12, 0, 170, 99 * kKiB, 96 * kMiB, 32 * kGiB, 1536}},
  };
}

std::string_view variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

std::optional<uint64_t> parse_number(std::string_view text) {
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

std::optional<uint64_t> parse_parked(std::string_view schedule) {
  if (schedule == "parked") return 0;
  return schedule.starts_with(kParkedPrefix) ? parse_number(schedule.substr(kParkedPrefix.size()))
                                             : std::nullopt;
}

// Where the GPCs are not known: pairs of SMs, spread evenly over groups of at most 18.
std::vector<int> even_gpcs(int sm_count) {
  std::vector<int> gpcs;
  for (int groups = (sm_count + 17) / 18; groups > 0; --groups) {
    gpcs.push_back(groups == 1 ? sm_count : sm_count / groups / 2 * 2);
    sm_count -= gpcs.back();
  }
  return gpcs;
}

Gpu parse_gpu(std::string_view entry) {
  const size_t colon = entry.find(':');
  std::string known;
  for (auto& [key, gpu] : models()) {
    known.append(" ").append(key);
    if (key != entry.substr(0, colon)) continue;
    if (colon != entry.npos) {
      const uint64_t sm_count = parse_number(entry.substr(colon + 1)).value_or(0);
      require_value(sm_count >= 1 && sm_count <= 1024, "EMULATOR_GPUS names '", entry,
                    "'; the number of SMs after the colon must be from 1 to 1024");
      gpu.sm_count = sm_count;
    }
    if (colon != entry.npos || gpu.gpc_sms.empty()) gpu.gpc_sms = even_gpcs(gpu.sm_count);
    return gpu;
  }
  fail(CUDA_ERROR_INVALID_VALUE, "EMULATOR_GPUS names '", entry, "'; choose from", known);
}

}  // namespace

std::vector<Gpu> gpus_from_environment() {
  std::vector<Gpu> gpus;
  std::istringstream entries{std::string(variable("EMULATOR_GPUS", "h100"))};
  for (std::string entry; std::getline(entries, entry, ',');) gpus.push_back(parse_gpu(entry));
  return gpus;
}

Options options_from_environment() {
  return parse_options(variable("EMULATOR_SCHEDULE", "late"), variable("EMULATOR_CHECKS", "strict"),
                       variable("EMULATOR_EXECUTE", "1"), variable("EMULATOR_APPROX", "exact"));
}

int version_from_environment() {
  const std::string_view text = variable("EMULATOR_DRIVER_VERSION", "13000");
  const uint64_t version = parse_number(text).value_or(0);
  require_value(version >= 1000 && version < 100000, "EMULATOR_DRIVER_VERSION is '", text,
                "'; give 1000 x major + 10 x minor, such as 12040 for CUDA 12.4");
  return version;
}

Options parse_options(std::string_view schedule, std::string_view checks, std::string_view execute,
                      std::string_view approx) {
  Options options;
  if (const std::optional<uint64_t> seed = parse_number(schedule)) {
    options.schedule = Schedule::kSeeded;
    options.seed = *seed;
  } else if (const std::optional<uint64_t> warp = parse_parked(schedule)) {
    options.schedule = Schedule::kParked;
    options.seed = *warp;
  } else {
    require_value(schedule == "late" || schedule == "eager", "EMULATOR_SCHEDULE is '", schedule,
                  "'; choose late, eager, parked, parked:WARP or a whole number as a seed");
    options.schedule = schedule == "late" ? Schedule::kLate : Schedule::kEager;
  }

  require_value(checks == "strict" || checks == "lenient" || checks == "off", "EMULATOR_CHECKS is '", checks,
                "'; choose strict, lenient or off");
  if (checks == "lenient") options.checks = Checks::kLenient;
  if (checks == "off") options.checks = Checks::kOff;

  require_value(execute == "0" || execute == "1", "EMULATOR_EXECUTE is '", execute, "'; choose 0 or 1");
  options.execute = execute == "1";

  const auto name = std::ranges::find(kApproxNames, approx);
  require_value(name != kApproxNames.end(), "EMULATOR_APPROX is '", approx,
                "'; choose exact, up, down or mixed");
  options.approx = Approx(name - kApproxNames.begin());
  return options;
}

std::string format_options(const Options& options) {
  std::string schedule = std::to_string(options.seed);
  if (options.schedule == Schedule::kLate) schedule = "late";
  if (options.schedule == Schedule::kEager) schedule = "eager";
  if (options.schedule == Schedule::kParked) schedule.insert(0, kParkedPrefix);
  std::string checks = "strict";
  if (options.checks == Checks::kLenient) checks = "lenient";
  if (options.checks == Checks::kOff) checks = "off";
  return schedule + " " + checks + (options.execute ? " 1 " : " 0 ") + kApproxNames[int(options.approx)];
}

}  // namespace emulator::driver
