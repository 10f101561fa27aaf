#pragma once

#include <cuda.h>

#include <sstream>
#include <string>

namespace emulator::driver {

// Ends a driver call with `code`. The cause goes to standard error; answers to ordinary probes have none.
struct Error {
  CUresult code;
  std::string cause;
};

template <typename... Parts>
[[noreturn]] [[gnu::cold]] void fail(CUresult code, const Parts&... parts) {
  std::ostringstream cause;
  ((cause << parts), ...);
  throw Error{code, cause.str()};
}

template <typename... Parts>
void require(bool holds, CUresult code, const Parts&... parts) {
  if (!holds) fail(code, parts...);
}

template <typename... Parts>
void require_value(bool holds, const Parts&... parts) {
  require(holds, CUDA_ERROR_INVALID_VALUE, parts...);
}

// What a pointer argument points to.
template <typename T>
T& deref(T* argument) {
  require_value(argument != nullptr, "a pointer argument is null");
  return *argument;
}

// Inside a catch block: prints the exception's cause, and gives the CUDA error that stands for it.
CUresult report_exception(const char* where);

// The last cause that was printed.
std::string& last_cause();

}  // namespace emulator::driver
