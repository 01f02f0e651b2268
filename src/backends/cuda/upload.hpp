#pragma once

#include "backends/backend.hpp"

namespace moe4::cuda {

/// Enqueues the packing of one expert whose weights are on the device.
using ExpertPacker = std::function<void(const ExpertWeights& weights, int row, Stream stream)>;

/// Brings each row's expert to the device, a few at a time, packs it, and waits for them all.
void upload_experts(const Problem& problem, const ExpertSource& source, std::span<const int> rows,
                    const ExpertPacker& pack, Stream stream);

}  // namespace moe4::cuda
