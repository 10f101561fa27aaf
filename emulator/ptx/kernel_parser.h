#pragma once

#include "ptx/lexer.h"
#include "ptx/module.h"
#include "ptx/symbols.h"

namespace emulator {

// Reads what follows `.entry`, up to the brace that ends the kernel.
Kernel parse_kernel(Lexer& lexer, const ModuleScope& module);

}  // namespace emulator
