#pragma once

#include <cstdint>

namespace emulator {

enum class Schedule { kLate, kEager, kSeeded, kParked };
enum class Checks { kStrict, kLenient, kOff };
enum class Approx { kExact, kUp, kDown, kMixed };

// How launches are run: EMULATOR_SCHEDULE, EMULATOR_CHECKS, EMULATOR_EXECUTE and EMULATOR_APPROX.
struct Options {
  Schedule schedule = Schedule::kLate;
  uint64_t seed = 0;  // or the first warp to park
  Checks checks = Checks::kStrict;
  bool execute = true;
  Approx approx = Approx::kExact;
};

}  // namespace emulator
