#include "checkpoint/gguf_config.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace moe4 {
namespace {

struct GgufArchitecture {
  std::string_view name;
  std::string_view model_type;
  bool renormalize;          ///< Unless the file says.
  std::string_view scoring;  ///< Unless the file says; empty for the family's own.
  std::string_view activation;
};

constexpr auto kArchitectures = std::to_array<GgufArchitecture>({
    {"deepseek2", "deepseek_v3", false, "softmax"},
    {"deepseek32", "deepseek_v32", false},
    {"deepseek4", "deepseek_v4", true},
    {"deepseek41", "deepseek_v41", true},
    {"gemma4", "gemma4", true},
    {"glm-dsa", "glm_moe_dsa", false},
    {"glm4moe", "glm4_moe", false},
    {"glm5-next", "glm5_next", false},
    {"gpt-oss", "gpt_oss", true},
    {"kimi-k3", "kimi_linear", false, "", "situ"},
    {"kimi-linear", "kimi_linear", true},
    {"llama", "mixtral", true},
    {"llama4", "llama4", false},
    {"minimax-m2", "minimax_m2", true},
    {"minimax-m3", "minimax_m3", false},
    {"mistral4", "mistral4", false},
    {"nemotron_h_moe", "nemotron_h", false},
    {"olmoe", "olmoe", false},
    {"qwen2moe", "qwen2_moe", false},
    {"qwen35moe", "qwen3_5_moe", true},
    {"qwen3moe", "qwen3_moe", true},
    {"qwen3next", "qwen3_next", true},
    {"qwen3vlmoe", "qwen3_vl_moe", true},
    {"qwen4exp", "qwen4_exp", true},
});

constexpr auto kKeys = std::to_array<std::pair<const char*, const char*>>({
    {"activation.situ_beta", "activation_situ_beta"},
    {"activation.situ_linear_beta", "activation_situ_linear_beta"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"embedding_length", "hidden_size"},
    {"expert_count", "num_local_experts"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_group_count", "n_group"},
    {"expert_group_used_count", "topk_group"},
    {"expert_latent_length", "routed_expert_hidden_size"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_weights_norm", "norm_topk_prob"},
    {"expert_weights_scale", "routed_scaling_factor"},
    {"feed_forward_length", "intermediate_size"},
    {"moe_latent_size", "moe_latent_size"},
    {"swiglu_clamp_exp", "swiglu_limit"},
});

/// By llama.cpp's number. The fourth, softmax after top-k, equals the renormalised softmax.
constexpr std::array<std::string_view, 5> kScorings{"", "softmax", "sigmoid", "softmax",
                                                    "sqrtsoftplus"};

const GgufArchitecture& find_architecture(const Setting& setting) {
  const auto* const found =
      std::ranges::find(kArchitectures, setting.text(), &GgufArchitecture::name);
  if (found != kArchitectures.end()) return *found;
  std::array<std::string_view, kArchitectures.size()> names;
  std::ranges::transform(kArchitectures, names.begin(), &GgufArchitecture::name);
  setting.refuse(fmt::format("moe4 knows only these MoE families: {}", fmt::join(names, ", ")));
}

/// A setting may be a list with a value for each layer.
Json common_value(const Setting& setting, const Json& layer_types) {
  if (!setting.json().is_array()) return setting.json();
  Json common;
  for (size_t layer = 0; layer < std::min(layer_types.size(), setting.json().size()); ++layer) {
    if (layer_types[layer] == "dense") continue;
    if (common.is_null()) common = setting.json()[layer];
    if (common != setting.json()[layer]) setting.refuse("must be the same in every MoE layer");
  }
  return common;
}

}  // namespace

Json gguf_config(const Gguf& gguf) {
  const Setting metadata(gguf.metadata, gguf.tensors->origin());
  const GgufArchitecture& architecture = find_architecture(metadata["general.architecture"]);
  const auto setting = [&](std::string_view key) {
    return metadata[fmt::format("{}.{}", architecture.name, key)];
  };

  const int depth = setting("block_count").count() - setting("nextn_predict_layers").count(0);
  if (depth < 1 || depth > kMaxLayers) {
    setting("block_count").refuse(fmt::format("must be from 1 to {}", kMaxLayers));
  }
  Json types;
  for (int layer = 0; layer < depth; ++layer) {
    // A layer with no tensors at all is in a missing part, which loading it will report.
    const bool dense = gguf.tensors->has_under(fmt::format("blk.{}.", layer)) &&
                       !gguf.tensors->has_under(fmt::format("blk.{}.ffn_gate_inp.", layer)) &&
                       !gguf.tensors->has_under(fmt::format("blk.{}.ffn_down_exps.", layer));
    const bool hashed = layer < setting("hash_layer_count").count(0);
    const bool leading = layer < setting("leading_dense_block_count").count(0);
    const char* routed = hashed ? "hash_moe" : "moe";
    types.push_back(dense || leading ? "dense" : routed);
  }

  Json config{{"model_type", architecture.model_type},
              {"mlp_layer_types", types},
              {"norm_topk_prob", architecture.renormalize}};
  for (const auto& [key, name] : kKeys) {
    if (setting(key)) config[name] = common_value(setting(key), types);
  }
  for (const char* name : {"routed_scaling_factor", "n_group", "topk_group"}) {
    if (config[name].is_null() || config[name] == 0) config[name] = 1;
  }
  if (architecture.name == "glm5-next") config.emplace("swiglu_limit", 0);
  if (!architecture.activation.empty()) config["hidden_act"] = architecture.activation;

  const Setting gating = setting("expert_gating_func");
  if (gating.count(0) >= std::ssize(kScorings)) gating.refuse("moe4 knows only 1 to 4");
  const auto scoring = gating.count(0) == 0 ? architecture.scoring : kScorings[gating.count()];
  if (!scoring.empty()) config["scoring_func"] = scoring;
  if (gating.count(0) == 3) config["norm_topk_prob"] = true;
  return config;
}

}  // namespace moe4
