#pragma once

#include <cstdint>

#include "moe4/weights.hpp"

namespace moe4 {

/// A layer of random codes, with scales that keep unit-variance inputs near unit variance. Each
/// expert is generated on demand, and depends only on the spec, the seed and its id.
LayerWeights random_weights(const LayerSpec& spec, uint64_t seed = 0);

}  // namespace moe4
