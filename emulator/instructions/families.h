#pragma once

#include <map>
#include <string_view>

#include "ptx/decoder.h"

namespace emulator {

// Emits the instructions of one statement, or rejects it.
void decode_instruction(Decoder& decoder);

// By mnemonic. Where several families share one, `applies` tells them apart.
struct Form {
  void (*decode)(Decoder&);
  bool (*applies)(const Decoder&) = nullptr;
};
using Forms = std::multimap<std::string_view, Form>;

Forms integer_forms();
Forms logic_forms();
Forms floating_forms();
Forms compare_forms();
Forms convert_forms();
Forms move_forms();
Forms load_store_forms();
Forms control_forms();
Forms collective_forms();
Forms barrier_forms();
Forms mbarrier_forms();
Forms async_copy_forms();
Forms bulk_copy_forms();
Forms matrix_move_forms();
Forms mma_forms();
Forms wgmma_forms();
Forms tcgen05_forms();
Forms launch_control_forms();

}  // namespace emulator
