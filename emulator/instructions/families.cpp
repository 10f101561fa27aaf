#include "instructions/families.h"

namespace emulator {
namespace {

Forms all_forms() {
  Forms forms;
  for (const auto family :
       {integer_forms, logic_forms, floating_forms, compare_forms, convert_forms, move_forms,
        load_store_forms, control_forms, collective_forms, barrier_forms, mbarrier_forms, async_copy_forms,
        bulk_copy_forms, matrix_move_forms, mma_forms, wgmma_forms, tcgen05_forms, launch_control_forms}) {
    forms.merge(family());
  }
  return forms;
}

}  // namespace

void decode_instruction(Decoder& decoder) {
  static const Forms forms = all_forms();
  const Form* general = nullptr;
  for (auto [entry, end] = forms.equal_range(decoder.mnemonic()); entry != end; ++entry) {
    const Form& form = entry->second;
    if (!form.applies) {
      general = &form;
    } else if (form.applies(decoder)) {
      return form.decode(decoder);
    }
  }
  if (!general) decoder.reject("unknown instruction");
  general->decode(decoder);
}

}  // namespace emulator
