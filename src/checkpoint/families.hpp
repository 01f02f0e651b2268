// Model families: what each one's MoE layer computes, and how its configuration says so.
#pragma once

#include <string_view>
#include <vector>

#include "checkpoint/settings.hpp"
#include "moe4/spec.hpp"

namespace moe4 {

enum class RouterKind : uint8_t {
  plain,
  logit_bias,      ///< An ordinary linear layer with a bias.
  selection_bias,  ///< Has a bias that chooses experts but does not weigh them.
  normalized,      ///< Normalises and scales its input, and scales each expert's weight.
};

enum class LayerKind : uint8_t { dense, moe, hash_moe };

/// What a configuration says of a model's MoE layers, quantisation apart.
struct Architecture {
  std::string_view family;
  LayerSpec spec;  ///< Not yet validated, because that needs the format.
  int router_input = 0;
  RouterKind router = RouterKind::plain;
  bool interleaved = false;  ///< A fused matrix alternates gate and up rows.
  std::vector<LayerKind> layers;
};

/// The part of a Hugging Face configuration that describes the language model.
Setting text_config(const Setting& config);

/// gpt-oss's original/ folder is the one checkpoint that does not name its family.
bool is_original_gpt_oss(const Setting& config);

Architecture read_architecture(const Setting& config);

}  // namespace moe4
