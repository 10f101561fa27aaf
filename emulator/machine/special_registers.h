#pragma once

#include <string_view>

#include "ptx/program.h"

namespace emulator {

// Null if the target has no such register.
SpecialRegister find_special_register(std::string_view name, const Target& target);

uint64_t shared_window_address(const Warp& warp, int lane);
uint64_t dynamic_shared_address(const Warp& warp, int lane);

}  // namespace emulator
