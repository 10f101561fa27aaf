#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace emulator {

using Dim3 = std::array<uint32_t, 3>;

struct Program;  // a kernel's decoded instructions

struct Parameter {
  uint32_t offset = 0, bytes = 0;
};

struct Kernel {
  std::string name;
  std::vector<Parameter> parameters;
  uint32_t parameter_bytes = 0;
  uint32_t static_shared_bytes = 0;
  std::optional<Dim3> required_block, max_block, required_cluster;
  std::shared_ptr<const Program> program;
};

struct Module {
  std::string target;  // as in `.target`: "sm_90a"
  std::vector<Kernel> kernels;
};

// Throws Fault::Kind::kInvalidPtx, naming the line.
Module parse_module(std::string_view ptx);

}  // namespace emulator
