// The path for few tokens: two launches, no sort, and no tile wider than an expert needs.
#pragma once

#include "backends/backend.hpp"

namespace moe4::cuda {

/// The most (token, choice) pairs that it takes.
inline constexpr int kMaxStreamingSlots = 128;

size_t streaming_scratch_bytes(const Problem& problem, int64_t tokens);

/// Each row's sum is taken in `splits` parts (1, 2 or 4), by as many warps.
void run_streaming(const Problem& problem, const Job& job, int splits);

}  // namespace moe4::cuda
