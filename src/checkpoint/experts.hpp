// How producers name and lay out the tensors of a layer's experts.
#pragma once

#include "checkpoint/families.hpp"
#include "checkpoint/layer_tensors.hpp"
#include "moe4/weights.hpp"

namespace moe4 {

/// The format of the layer's first expert; nothing unless up and down are FP4, and alike.
std::optional<Format> stored_format(const LayerTensors& tensors);

/// Fills in the spec and the experts, whose views `owner` must keep alive. Checks every shape and
/// type, but reads only the global scales.
LayerWeights read_experts(LayerTensors& tensors, const Architecture& model,
                          const std::shared_ptr<const void>& owner);

/// Throws unless the spec is within moe4's limits, blaming `file`.
void validate(const LayerSpec& spec, const std::filesystem::path& file);

}  // namespace moe4
