// TMA loads of a whole SharedTile, one box for each of its swizzle atoms. A whole warp calls them.
#pragma once

#include "include/pipeline.cuh"
#include "include/shared_access.cuh"
#include "include/tma.cuh"

namespace tw {

// Arrives once at `full`, whose phase completes when the tile has landed. An L2Policy is optional.
template <class Tile, class... Policy>
__device__ void tma_load_tile(Tile& tile, const TensorMap& map, TmaCoord at, Barrier& full,
                              Policy... policy) {
  // The election waits for every lane. So no lane can fall two phases behind on a barrier that the warp
  // waits on, where the phase's parity would mislead it.
  if (!elect_one()) return;
  full.arrive_and_expect_tx(sizeof(Tile));
#pragma unroll
  for (int atom = 0; atom < Tile::kAtoms; ++atom, at.col += Tile::kAtomCols) {
    tma_load(tile.atoms[atom], map, at, full, policy...);
  }
}

// TMA fills in zeros only outside its tensor. To zero rows that lie inside it, this lets the tile land on a
// barrier of its own, overwrites those rows, and only then arrives at `full`.
class ZeroFillingLoader {
 public:
  // `landed` expects one arrival, and only this warp uses it.
  __device__ explicit ZeroFillingLoader(Barrier& landed) : landed_(landed) {}

  // As tma_load_tile, and if `zero_fill`, only the first `rows` keep what was loaded.
  template <class Tile, class... Policy>
  __device__ void load(Tile& tile, const TensorMap& map, TmaCoord at, Barrier& full, bool zero_fill, int rows,
                       Policy... policy) {
    tma_load_tile(tile, map, at, zero_fill ? landed_ : full, policy...);
    if (!zero_fill) return;

    landed_.wait(state_.phase);
    state_.advance();
    zero_rows_from(tile, rows);
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) full.arrive();
  }

 private:
  // A swizzle moves nothing from one row to another, so it can be ignored.
  template <class Tile>
  static __device__ void zero_rows_from(Tile& tile, int row) {
#pragma unroll 1
    for (int byte = Tile::offset(row, 0) + lane_index() * sizeof(uint4); byte < Tile::kAtomBytes;
         byte += kWarpThreads * sizeof(uint4)) {
#pragma unroll
      for (auto& atom : tile.atoms) store_shared(shared_address(atom) + byte, uint4{});
    }
  }

  Barrier& landed_;
  PipelineState<1> state_;
};

}  // namespace tw
