#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/gpu.h"
#include "ptx/module.h"

namespace emulator::driver {

// One kernel of a loaded image. It keeps the image alive for launches that have yet to run.
struct Code {
  std::shared_ptr<const Kernel> kernel;
  uint32_t registers = 0;  // a thread; unknown for PTX text
};

// A cubin or PTX text, parsed.
class Image {
 public:
  explicit Image(const void* data);

  void require_runs_on(const Gpu& gpu) const;
  Code code(const char* name) const;
  int architecture() const { return architecture_; }

 private:
  std::shared_ptr<const Module> module_;
  std::map<std::string, uint32_t> registers_;
  bool is_cubin_;
  int architecture_ = 0;  // 10 x major + minor
};
using ImagePtr = std::shared_ptr<const Image>;

}  // namespace emulator::driver
