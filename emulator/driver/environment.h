#pragma once

#include <string_view>
#include <vector>

#include "core/gpu.h"
#include "core/options.h"

namespace emulator::driver {

// Each of these throws an Error that names the variable, its value and the values allowed.
std::vector<Gpu> gpus_from_environment();
Options options_from_environment();
int version_from_environment();

// The values of EMULATOR_SCHEDULE, EMULATOR_CHECKS, EMULATOR_EXECUTE and EMULATOR_APPROX, as text and back.
Options parse_options(std::string_view schedule, std::string_view checks, std::string_view execute,
                      std::string_view approx);
std::string format_options(const Options& options);

}  // namespace emulator::driver
