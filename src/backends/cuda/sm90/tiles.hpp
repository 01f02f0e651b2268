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
  int narrow_groups = 0;   ///< A tile of up to this many groups of tokens uses mma.sync.
  bool staggered = false;  ///< The warpgroups take turns at their epilogues.
};

inline constexpr std::array kTileShapes{
    TileShape{4, 64, 2, {630, 110}, CodeOrder::scattered, false, 2},
    TileShape{4, 96, 2, {640, 110}},
    TileShape{3, 176, 1, {645, 85}},
    TileShape{2, 256, 1, {645, 52}},
    TileShape{4, 64, 2, {690, 114}, CodeOrder::nibbles, false, 2},
    TileShape{4, 96, 1, {640, 60}, CodeOrder::nibbles, true},
    TileShape{3, 176, 1, {640, 45}, CodeOrder::nibbles, true, 0, true},
    TileShape{2, 256, 1, {645, 23}, CodeOrder::nibbles, true},
};

enum class Products { both, up, down };

struct TileParameters {
  TiledCall call;
  Products products;
  int lag;          ///< How many tiles the down product runs behind the up product.
  int split_items;  ///< So many of the last items are cut into parts, so that blocks end together.
  int part_slabs;   ///< In such a part. It divides an item's.
  int prefetch_chunks;  ///< Of each first item, fetched into L2 while the sort runs.
  Slots slots;
};

/// Between the two products of an FP8 call: gives each token's intermediate its own scale.
void quantize_intermediate(const TiledCall& call, int most_tiles, int tile_tokens,
                           const DeviceInfo& device, Stream stream);

/// Each shape is compiled in a file of its own.
template <int kShapeIndex>
void launch_tiles(const TileParameters& parameters, const DeviceInfo& device, Stream stream);

}  // namespace moe4::cuda::sm90
