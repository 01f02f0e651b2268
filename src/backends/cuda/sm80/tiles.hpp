// The Ampere kernel's shapes, and how the host launches it.
#pragma once

#include <array>

#include "backends/cuda/cost_model.hpp"
#include "backends/cuda/tiling.hpp"

namespace moe4::cuda::sm80 {

struct TileShape {
  int warps;
  int strips;  ///< For each warp.
  int tokens;  ///< The most in a tile.
  int stages;
  int blocks;  ///< How many should fit in an SM's registers.
  ChunkCycles cycles;

  [[nodiscard]] constexpr int slabs() const { return warps * strips / kSlabStrips; }
  [[nodiscard]] constexpr int stage_bytes() const {
    return tokens * kPanelBytes + slabs() * kMaxTileBytes;
  }
  [[nodiscard]] constexpr size_t shared_bytes() const { return size_t{1} * stages * stage_bytes(); }
};

inline constexpr std::array kTileShapes{

    TileShape{4, 2, 32, 5, 5, {300, 120}},
    TileShape{4, 4, 64, 4, 2, {840, 208}},
};

struct TileParameters {
  TiledCall call;
  int most_tiles;
  bool down;
};

/// Each shape is compiled in a file of its own.
template <int kShapeIndex>
void launch_tiles(const TileParameters& parameters, const DeviceInfo& device, Stream stream);

}  // namespace moe4::cuda::sm80
