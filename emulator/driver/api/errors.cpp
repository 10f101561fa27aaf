// The names and descriptions of errors.
#include <cctype>
#include <string_view>

#include "driver/driver.h"

using namespace emulator::driver;

namespace {

struct ErrorText {
  const char* name;
  std::string description;
};

// CUDA_ERROR_OUT_OF_MEMORY is "out of memory".
ErrorText describe(const char* name) {
  constexpr std::string_view kPrefix = "CUDA_ERROR_";
  if (!std::string_view(name).starts_with(kPrefix)) return {name, "no error"};
  std::string description = name + kPrefix.size();
  for (char& letter : description) letter = letter == '_' ? ' ' : std::tolower(letter);
  return {name, description};
}

const ErrorText& text_of(CUresult error) {
  static const auto& texts = *new std::map<CUresult, ErrorText>{
#define ERROR(name) {name, describe(#name)},
#include "error_names.inc"  // listed from cuda.h by emulator.mk
#undef ERROR
  };
  require_value(texts.contains(error));
  return texts.at(error);
}

}  // namespace

CUresult cuGetErrorName(CUresult error, const char** name) {
  return guarded([&] {
    deref(name) = nullptr;
    *name = text_of(error).name;
  });
}

CUresult cuGetErrorString(CUresult error, const char** description) {
  return guarded([&] {
    deref(description) = nullptr;
    *description = text_of(error).description.c_str();
  });
}
