#pragma once

#include "backends/backend.hpp"

namespace moe4 {

/// Plain float64 code over the weights as they are stored: the measure of every other backend.
const Backend& reference_backend();

}  // namespace moe4
