#pragma once

#include "backends/backend.hpp"

namespace moe4 {

/// SIMD kernels on a pool of threads. Its tactics are the instruction sets that this CPU has.
const Backend& cpu_backend();

}  // namespace moe4
