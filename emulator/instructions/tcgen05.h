#pragma once

#include <vector>

#include "instructions/families.h"
#include "machine/memory.h"

namespace emulator {

void require_tcgen05(const Decoder& decoder);
// Of `.cta_group::1` or `::2`.
uint32_t decode_group_size(Decoder& decoder);
// The blocks that an instruction of that group acts on, the even one first.
std::vector<Block*> blocks_of_group(Warp& warp, uint32_t size);
// The address in tensor memory that these lanes must agree on.
TensorAddress tensor_address(Warp& warp, const Address& address, LaneMask lanes);

void decode_tensor_allocation(Decoder& decoder, bool allocates);
void decode_tensor_move(Decoder& decoder, bool stores);
void decode_tensor_mma(Decoder& decoder);
void decode_tensor_commit(Decoder& decoder);

}  // namespace emulator
