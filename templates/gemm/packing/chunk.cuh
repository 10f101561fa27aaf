// Pairs each 16-byte chunk of a packed, channels-last array with its elements in an array of any strides.
#pragma once

#include "include/operand_layout.cuh"
#include "include/straddle.cuh"

namespace tw {

// A warp takes chunks of kRunPixels neighbouring pixels. With 16, its accesses cover whole sectors both in
// the packed array and in the planes of NCHW or of a transposed matrix, with no transposition through shared
// memory.
template <class Args, class Element, int kRunPixels>
class PackedChunk {
 public:
  static constexpr int kElements = kChunkBytes / sizeof(Element);

  // Turns are numbered over all threads of the grid.
  __device__ PackedChunk(const Args& args, uint32_t turn) : args_(args), number_(turn) {
    if constexpr (kRunPixels > 1) {
      const auto [run, in_pixel] = args.pixel_chunks.divide(turn / kRunPixels);
      number_ =
          (static_cast<uint32_t>(run) * kRunPixels + turn % kRunPixels) * args.pixel_chunks.value + in_pixel;
    }
  }

  __device__ bool exists() const { return number_ < args_.chunks; }

  __device__ uint4& packed() const { return reinterpret_cast<uint4*>(args_.packed)[number_]; }

  __device__ void store(uint4 chunk) const {
    if (exists()) packed() = chunk;
  }

  // Calls visit(index, element) for all but the padding. With few channels, a chunk spans several pixels.
  template <class Visit>
  __device__ void for_each_element(Visit visit) const {
    auto [address, w, channel] = first_element();
    const int64_t to_next_pixel = args_.pixel_bytes - (args_.pixel_elements.value - 1) * args_.channel_bytes;
#pragma unroll
    for (int index = 0; index < kElements; ++index) {
      if (has_pixel(w) && channel < args_.channels) visit(index, *reinterpret_cast<Element*>(address));
      const bool ends_pixel = ++channel == args_.pixel_elements.value;
      address += ends_pixel ? to_next_pixel : args_.channel_bytes;
      channel = ends_pixel ? 0 : channel;
      w += ends_pixel;
    }
  }

  // Each element gets a register of its own, so that no load has to wait for another.
  __device__ void load_elements(uint32_t (&elements)[kElements]) const {
    for_each_element([&](int index, const Element& element) { elements[index] = element; });
  }

  static __device__ uint4 joined(const uint32_t (&elements)[kElements]) {
    constexpr int kInWord = kElements / 4;
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < kElements; ++i) words[i / kInWord] |= elements[i] << i % kInWord * 32 / kInWord;
    return {words[0], words[1], words[2], words[3]};
  }

  // For channels that are adjacent bytes. At a pixel's ends the vectors would reach outside it, and perhaps
  // outside the array, so there the bytes are loaded one by one.
  __device__ Straddle load_straddle() const {
    const auto [address, w, channel] = first_element();
    const int start = reinterpret_cast<uint64_t>(address) % kChunkBytes;
    if (has_pixel(w) && channel >= start && channel - start <= args_.channels - 2 * kChunkBytes) {
      const uint4* vectors = reinterpret_cast<const uint4*>(address - start);
      return {vectors[0], vectors[1], static_cast<uint32_t>(start)};
    }
    const int count = has_pixel(w) ? args_.channels - channel : 0;
    uint32_t bytes[kElements];
#pragma unroll
    for (int i = 0; i < kElements; ++i) bytes[i] = i < count ? address[i] : 0;
    return {joined(bytes), {}, 0};
  }

 private:
  struct Place {
    uint8_t* address;
    int w, channel;
  };

  __device__ Place first_element() const {
    const auto [line, in_row] = args_.row_chunks.divide(number_);
    const auto [image, h] = args_.height.divide(line);
    const auto [pixel, channel] = args_.pixel_elements.divide(in_row * kElements);
    const int w = pixel - args_.left;
    return {args_.strided + image * args_.image_bytes + h * args_.row_bytes + w * args_.pixel_bytes +
                channel * args_.channel_bytes,
            w, channel};
  }

  __device__ bool has_pixel(int w) const { return exists() && static_cast<uint32_t>(w) < args_.width; }

  const Args& args_;
  uint32_t number_;
};

}  // namespace tw
