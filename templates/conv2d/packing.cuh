// Pairs each 16-byte chunk of a packed, channels-last array with its elements in an array of any strides.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// A warp takes two chunks of each of kRunPixels neighbouring pixels. Its accesses then cover whole sectors
// both in the packed array and in the planes of NCHW, with no transposition through shared memory.
template <class Args, int kRunPixels>
class PackedChunk {
 public:
  static constexpr int kElements = 8;

  // Turns are numbered over all threads of the grid.
  __device__ PackedChunk(const Args& args, uint32_t turn) : args_(args) {
    const auto [run, in_pixel] = args.pixel_chunks.divide(turn / kRunPixels);
    number_ =
        (static_cast<uint32_t>(run) * kRunPixels + turn % kRunPixels) * args.pixel_chunks.value + in_pixel;
  }

  __device__ bool exists() const { return number_ < args_.chunks; }

  __device__ uint4& packed() const { return reinterpret_cast<uint4*>(args_.packed)[number_]; }

  // Calls visit(index, element) for all but the padding. With few channels, a chunk spans several pixels.
  template <class Visit>
  __device__ void for_each_element(Visit visit) const {
    const auto [line, in_row] = args_.row_chunks.divide(number_);
    const auto [image, h] = args_.height.divide(line);
    const auto [pixel, first_channel] = args_.pixel_elements.divide(in_row * kElements);
    int w = pixel - args_.left, channel = first_channel;
    uint8_t* address = args_.strided + image * args_.image_bytes + h * args_.row_bytes +
                       w * args_.pixel_bytes + channel * args_.channel_bytes;
    const int64_t to_next_pixel = args_.pixel_bytes - (args_.pixel_elements.value - 1) * args_.channel_bytes;
#pragma unroll
    for (int index = 0; index < kElements; ++index) {
      if (exists() && channel < args_.channels && static_cast<uint32_t>(w) < args_.width) {
        visit(index, *reinterpret_cast<uint16_t*>(address));
      }
      const bool ends_pixel = ++channel == args_.pixel_elements.value;
      address += ends_pixel ? to_next_pixel : args_.channel_bytes;
      channel = ends_pixel ? 0 : channel;
      w += ends_pixel;
    }
  }

 private:
  const Args& args_;
  uint32_t number_;
};

}  // namespace tw
