#pragma once

#include "backends/backend.hpp"

namespace moe4::cuda {

void run_router(const Problem& problem, const RoutingJob& job);

}  // namespace moe4::cuda
