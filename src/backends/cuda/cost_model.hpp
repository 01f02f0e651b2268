// Expected times for uniform routing, from the device's rates and the tokens on each expert.
#pragma once

#include "backends/backend.hpp"

namespace moe4::cuda {

/// What a kernel that multiplies tiles costs, as fitted on an H100. Cycles are an SM's, at its
/// nominal clock, for one chunk of one item.
struct TileCosts {
  int slabs;            ///< In an item.
  int tokens;           ///< The most in a tile.
  double least_cycles;  ///< For decoding, however few the tokens are.
  double cycles_per_token;
  double launch_seconds;  ///< For the whole call.
};

double estimate_streaming(const Problem& problem, int warps, int64_t tokens);
double estimate_tiled(const Problem& problem, const TileCosts& costs, int64_t tokens);

}  // namespace moe4::cuda
