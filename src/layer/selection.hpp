// Which backend serves a layer. The support query and Engine share these, so they cannot disagree.
#pragma once

#include "backends/backend.hpp"

namespace moe4 {

/// Throws unless the arguments can describe a layer.
Problem make_problem(const LayerSpec& spec, int local_experts, const DeviceInfo& device,
                     const EngineOptions& options);

/// The most tokens whose scratch fits the limit. It may be 0.
int64_t largest_chunk(const Backend& backend, const Problem& problem);

std::vector<Tactic> allowed_tactics(const Backend& backend, const Problem& problem,
                                    const EngineOptions& options);

/// The backend that the options name, or the best. Throws with the reasons if it cannot run.
const Backend& select_backend(const Problem& problem, const EngineOptions& options);

}  // namespace moe4
