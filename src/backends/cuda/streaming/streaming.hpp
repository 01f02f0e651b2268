// The path for few tokens. A block takes 64 intermediate features of one expert: it computes them
// from x, and at once multiplies them by their 64 columns of the down matrix. No block waits for
// another, so its weights stream without a pause. A second launch adds up the blocks' results.
#pragma once

#include <array>

#include "backends/backend.hpp"

namespace moe4::cuda {

/// The threads that take one slice.
struct SliceTeam {
  int blocks;  ///< More than one make a cluster, which spreads few slices more evenly over the SMs.
  int warps;   ///< In each block.
};

inline constexpr std::array kSliceTeams{SliceTeam{1, 8}, SliceTeam{1, 16}, SliceTeam{2, 8}};

/// The largest batch that it takes; 0 if a token does not fit in shared memory.
int64_t most_streaming_tokens(const Problem& problem);

/// The most slots that share one pass over an expert's weights.
int streaming_group_size(const Problem& problem, int64_t tokens);

size_t streaming_scratch_bytes(const Problem& problem, int64_t tokens);

void run_streaming(const Problem& problem, const Job& job, SliceTeam team);

}  // namespace moe4::cuda
