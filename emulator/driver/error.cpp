#include "driver/error.h"

#include <cstdio>
#include <new>

#include "core/fault.h"

namespace emulator::driver {
namespace {

CUresult code_of(Fault::Kind kind) {
  switch (kind) {
    case Fault::Kind::kInvalidPtx: return CUDA_ERROR_INVALID_PTX;
    case Fault::Kind::kIllegalAddress: return CUDA_ERROR_ILLEGAL_ADDRESS;
    case Fault::Kind::kMisalignedAddress: return CUDA_ERROR_MISALIGNED_ADDRESS;
    case Fault::Kind::kIllegalInstruction: return CUDA_ERROR_ILLEGAL_INSTRUCTION;
    case Fault::Kind::kSynchronisation: return CUDA_ERROR_LAUNCH_FAILED;
    case Fault::Kind::kDeadlock: return CUDA_ERROR_LAUNCH_TIMEOUT;
  }
  return CUDA_ERROR_UNKNOWN;
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const Fault& fault) {
    return {code_of(fault.kind()), fault.what()};
  } catch (const std::bad_alloc&) {
    return {CUDA_ERROR_OUT_OF_MEMORY, "the host is out of memory"};
  } catch (const std::exception& exception) {
    return {CUDA_ERROR_UNKNOWN, std::string("a bug in the emulator: ") + exception.what()};
  }
}

}  // namespace

CUresult report_exception(const char* where) {
  const Error error = current_error();
  if (!error.cause.empty()) {
    last_cause() = error.cause;
    std::fprintf(stderr, "emulator: %s: %s\n", where, error.cause.c_str());
  }
  return error.code;
}

std::string& last_cause() {
  thread_local auto& cause = *new std::string;  // outlives a client's static destructors
  return cause;
}

}  // namespace emulator::driver
