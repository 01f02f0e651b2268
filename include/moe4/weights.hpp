#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "moe4/matrix.hpp"
#include "moe4/spec.hpp"

namespace moe4 {

/// An [out, in] matrix as safetensors checkpoints store it, on any device and with any strides.
struct Fp4Matrix {
  Matrix codes;            ///< u8 [out, in / 2]. Element 2j is the low nibble of byte j.
  Matrix scales;           ///< u8 [out, in / block]: E8M0 or E4M3 bits.
  float global_scale = 1;  ///< Multiplies every weight.
  float input_scale = 0;   ///< The calibrated global scale of NVFP4 activations; 0 if none.
  Matrix bias;             ///< Floating-point [1, out], or absent.
};

struct ExpertWeights {
  Fp4Matrix gate;                     ///< [intermediate, hidden]; absent if not gated.
  Fp4Matrix up;                       ///< [intermediate, hidden]
  Fp4Matrix down;                     ///< [hidden, intermediate]
  std::shared_ptr<const void> owner;  ///< Keeps the views alive, if they need it.
};

/// Gives an expert's weights by id. It may be called more than once, from several threads.
using ExpertSource = std::function<ExpertWeights(int expert)>;

/// All but `token_experts` are floating-point, and any may be absent.
struct RouterWeights {
  Matrix weight;          ///< [experts, router input]. Without it, callers pass logits.
  Matrix input_scale;     ///< [1, router input]: multiplies the router's input.
  Matrix logit_bias;      ///< [1, experts]: part of the router's product.
  Matrix selection_bias;  ///< [1, experts]: added to the scores to choose, but not to weigh.
  Matrix expert_scale;    ///< [1, experts]: multiplies the final weights.
  Matrix token_experts;   ///< Integer [vocabulary, top_k]: fixes the ids of a hash-routed layer.
  std::shared_ptr<const void> owner;
};

/// A whole layer before packing: what a checkpoint, or a caller with tensors, provides.
struct LayerWeights {
  LayerSpec spec;
  ExpertSource expert;
  RouterWeights router;
};

}  // namespace moe4
