// How producers name the tensors of a layer's router.
#pragma once

#include "checkpoint/families.hpp"
#include "checkpoint/layer_tensors.hpp"
#include "moe4/weights.hpp"

namespace moe4 {

/// `owner` must keep the tensors alive.
RouterWeights read_router(LayerTensors& tensors, const Architecture& model, LayerKind kind,
                          const std::shared_ptr<const void>& owner);

}  // namespace moe4
