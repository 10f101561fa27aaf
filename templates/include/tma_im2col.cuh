// TMA's im2col mode, for images [N, H, W, C]: a box holds one filter tap's input for a run of output pixels.
#pragma once

#include "include/tma.cuh"

namespace tw {

// Where the filter's corner lies for a box's first pixel. It must be inside the map's bounding box.
struct Pixel {
  int channel, w, h, image;
};

// From the filter's corner to one of its taps. Each is at most 255.
struct Tap {
  uint16_t w, h;
};

// The pixels run along W, then H, and on into the next image. Padding arrives as zeros.
__device__ inline void tma_load(void* box, const TensorMap& map, Pixel at, Tap tap, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.channel), "r"(at.w), "r"(at.h), "r"(at.image), "r"(full.address()), "h"(tap.w),
      "h"(tap.h)
      : "memory");
}

__device__ inline void tma_multicast(void* box, const TensorMap& map, Pixel at, Tap tap, Barrier& full,
                                     uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}, %9;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.channel), "r"(at.w), "r"(at.h), "r"(at.image), "r"(full.address()), "h"(tap.w),
      "h"(tap.h), "h"(blocks)
      : "memory");
}

__device__ inline void tma_load_2cta(void* box, const TensorMap& map, Pixel at, Tap tap, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.cta_group::2.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.channel), "r"(at.w), "r"(at.h), "r"(at.image), "r"(peer_address(&full, 0)),
      "h"(tap.w), "h"(tap.h)
      : "memory");
}

}  // namespace tw
