// A tile's weights are some rows of `gate` and then the same rows of `up`, so that each gate value meets its
// up value on the chip. The tile of the result is half as wide.
#pragma once

namespace tw {

// What a scheduler takes in place of the Stage, so that a Work counts the result's rows and columns.
template <class Stage, bool kSwapped = false>
struct GatedTile {
  static constexpr int kTileM = Stage::kTileM / (kSwapped ? 2 : 1),
                       kTileN = Stage::kTileN / (kSwapped ? 1 : 2);
};

}  // namespace tw
