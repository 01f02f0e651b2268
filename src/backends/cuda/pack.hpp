#pragma once

#include "backends/backend.hpp"

namespace moe4::cuda {

/// Enqueues the packing of one expert whose weights are on the device.
void pack_expert(const Problem& problem, const ExpertWeights& weights, std::byte* packed,
                 Stream stream);

}  // namespace moe4::cuda
