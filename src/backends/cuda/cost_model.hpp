// Expected times for uniform routing, from the device's rates and the tokens on each expert.
#pragma once

#include "backends/cuda/streaming/streaming.hpp"

namespace moe4::cuda {

/// What one chunk of one item takes, in an SM's cycles at its nominal clock, as fitted on an H100.
struct ChunkCycles {
  int least;  ///< For decoding, however few the tokens are.
  int per_ten_tokens;
};

struct TileCosts {
  int slabs;   ///< In an item.
  int tokens;  ///< The most in a tile.
  ChunkCycles cycles;
  double launch_seconds;  ///< For the whole call.
};

double estimate_streaming(const Problem& problem, SliceTeam team, int64_t tokens);
double estimate_tiled(const Problem& problem, const TileCosts& costs, int64_t tokens);

}  // namespace moe4::cuda
