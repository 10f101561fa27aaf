// The banded order, with K cut into parts where tiles alone would leave SMs idle.
#pragma once

#include "gemm/scheduler/raster.cuh"

namespace tw {

// The parts take the place of the outer batch axis: the operands repeat along it, and the result is a
// workspace with a matrix for each part, which split_sum.cu.j2 adds up. Without a split, part_steps is 0.
template <class Args, class Stage>
class PartsScheduler {
 public:
  __device__ explicit PartsScheduler(const Args& args) : args_(args), tiles_(args) {}

  __device__ bool next(Work& work) {
    if (!tiles_.next(work)) return false;
    if (args_.part_steps != 0) {
      work.first_step = work.outer_batch * args_.part_steps;
      work.steps = min(args_.part_steps, args_.steps - work.first_step);
    }
    return true;
  }

 private:
  const Args& args_;
  BandedScheduler<Args, Stage, ClusterShape<1, 1>> tiles_;
};

}  // namespace tw
