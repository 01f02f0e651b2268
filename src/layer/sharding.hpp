// Which part of a layer a rank holds.
#pragma once

#include "moe4/layer.hpp"

namespace moe4 {

/// The spec with this rank's share of the intermediate size.
LayerSpec shard_spec(const LayerSpec& spec, Shard tp);

/// Views of this rank's share of a whole expert.
ExpertWeights shard_expert(const LayerSpec& spec, Shard tp, ExpertWeights weights);

/// Each global expert's local index, or -1.
std::vector<int32_t> local_indices(const LayerSpec& spec, const LayerOptions& options);

int count_local(const std::vector<int32_t>& local_index);

}  // namespace moe4
