#pragma once

#include <cstdint>

// The host's virtual memory behind device allocations. Nothing costs physical memory until it is written.
namespace emulator::driver::pages {

// An inaccessible range, followed by a gap so that an overrun does not land in the next one.
uint64_t reserve(uint64_t bytes);

// Makes a reserved range readable and writable, with kPoison in every byte.
void poison(uint64_t base, uint64_t bytes);

// The addresses stay reserved for a while, so that a use after free does not hit a new allocation.
void release(uint64_t base, uint64_t bytes);

}  // namespace emulator::driver::pages
