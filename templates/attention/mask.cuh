// Which keys a query sees. Every mask is a range of keys, whose ends never move back as the query advances.
#pragma once

#include "include/prelude.cuh"

namespace tw {

struct KeyRange {
  int begin, end;
};

class Mask {
 public:
  Mask() = default;

  template <class Args>
  __device__ Mask(const Args& args, int batch) {
    const auto bound = [&](const uint8_t* bounds, int64_t stride, int otherwise) {
      if (!bounds) return otherwise;
      // The shuffle tells ptxas that all lanes agree, so loops over the keys stay in uniform registers.
      const int key = __shfl_sync(~0u, *reinterpret_cast<const int*>(bounds + batch * stride), 0);
      return min(max(key, 0), args.seq_k);
    };
    valid_ = {bound(args.kv_start, args.kv_start_bytes, 0),
              bound(args.kv_end, args.kv_end_bytes, args.seq_k)};
    first_end_ = args.first_end + (args.follows_kv_end ? valid_.end : 0);
    window_ = args.window;
  }

  // Memory outside these may hold anything.
  __device__ KeyRange valid() const { return valid_; }

  // Its end may lie before its beginning.
  __device__ KeyRange seen_by(int query) const {
    const int end = first_end_ + query;
    return {max(valid_.begin, end - window_), min(valid_.end, end)};
  }

 private:
  KeyRange valid_;
  int first_end_, window_;
};

}  // namespace tw
