#pragma once

#include "device/platform.hpp"
#include "moe4/tuning.hpp"

namespace moe4 {

/// The token counts to tune, rising: 1, 2, 3, 4, 6, 8, 12 and so on, and the ceiling itself.
std::vector<int64_t> tuning_buckets(const Engine& engine, int64_t max_tokens);

/// `clock` measures the budget, and calls on the CPU.
TuneReport tune(const Engine& engine, const Matrix& packed, const TuneOptions& options,
                const Clock& clock);

}  // namespace moe4
