// Expected times for uniform routing, from the device's rates and the tokens on each expert.
#pragma once

#include "backends/backend.hpp"

namespace moe4::cuda {

/// What a kernel that multiplies tiles costs. Cycles are an SM's, for one slab's chunk.
struct TileCosts {
  int slabs;   ///< In one piece of work.
  int tokens;  ///< The most in a tile.
  double cycles_per_token;
  double least_cycles;    ///< However few the tokens are: decoding, or waiting for memory.
  double finish_chunks;   ///< Starting and finishing a piece, as a number of chunks.
  double launch_seconds;  ///< For the whole call.
};

double estimate_streaming(const Problem& problem, int splits, int64_t tokens);
double estimate_tiled(const Problem& problem, const TileCosts& costs, int64_t tokens);

}  // namespace moe4::cuda
