#pragma once

#include <stdexcept>
#include <string>

namespace emulator {

// Something that a GPU would refuse or punish. The driver prints it and turns it into a CUDA error.
class Fault : public std::runtime_error {
 public:
  enum class Kind {
    kInvalidPtx,          // malformed, or an instruction, modifier or operand count that we do not know
    kIllegalAddress,      // outside every live allocation, or outside the block's shared memory
    kMisalignedAddress,   //
    kIllegalInstruction,  // well formed, but against a rule of the PTX manual
    kSynchronisation,     // a race, or a missing fence, wait or barrier
    kDeadlock,
  };

  Fault(Kind kind, const std::string& cause) : std::runtime_error(cause), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace emulator
