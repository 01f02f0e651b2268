// The path for few tokens. A block takes 64 intermediate features of one expert: it computes them
// from x, and at once multiplies them by their 64 columns of the down matrix. No block waits for
// another, so its weights stream without a pause. A second launch adds up the blocks' results.
#pragma once

#include "backends/backend.hpp"

namespace moe4::cuda {

/// The largest batch that it takes; 0 if a token does not fit in shared memory.
int64_t most_streaming_tokens(const Problem& problem);

/// The most slots that share one pass over an expert's weights.
int streaming_group_size(const Problem& problem, int64_t tokens);

size_t streaming_scratch_bytes(const Problem& problem, int64_t tokens);

/// `warps` is 8 or 16.
void run_streaming(const Problem& problem, const Job& job, int warps);

}  // namespace moe4::cuda
