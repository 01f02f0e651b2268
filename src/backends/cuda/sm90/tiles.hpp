// The Hopper kernel's shapes, and how the host launches it.
#pragma once

#include <array>

#include "backends/cuda/cost_model.hpp"
#include "backends/cuda/tiling.hpp"

namespace moe4::cuda::sm90 {

inline constexpr int kSharedMemory = 227 << 10;

struct TileShape {
  int slabs;   ///< One for each consumer warpgroup.
  int tokens;  ///< The most in a tile. Narrower tiles use narrower instructions.
  int panels;  ///< In each stage of the pipeline.
  ChunkCycles cycles;
  CodeOrder order = CodeOrder::scattered;
  bool fp8 = false;
};

inline constexpr std::array kTileShapes{
    TileShape{4, 64, 2, {630, 110}},
    TileShape{4, 96, 2, {640, 110}},
    TileShape{3, 176, 1, {645, 85}},
    TileShape{2, 256, 1, {645, 52}},
    TileShape{4, 64, 2, {690, 114}, CodeOrder::nibbles},
    TileShape{4, 96, 1, {640, 60}, CodeOrder::nibbles, true},
    TileShape{3, 176, 1, {640, 45}, CodeOrder::nibbles, true},
    TileShape{2, 256, 1, {645, 23}, CodeOrder::nibbles, true},
};

enum class Products { both, up, down };

struct TileParameters {
  TiledCall call;
  Products products;
  int lag;  ///< How many tiles the down product runs behind the up product.
};

/// Between the two products of an FP8 call: gives each token's intermediate its own scale.
void quantize_intermediate(const TiledCall& call, int most_tiles, int tile_tokens,
                           const DeviceInfo& device, Stream stream);

/// Each shape is compiled in a file of its own.
template <int kShapeIndex>
void launch_tiles(const TileParameters& parameters, const DeviceInfo& device, Stream stream);

}  // namespace moe4::cuda::sm90
