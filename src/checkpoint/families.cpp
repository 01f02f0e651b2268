#include "checkpoint/families.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "checkpoint/file.hpp"

namespace moe4 {
namespace {

/// The settings that a family's own code reads. A configuration that changes any other is refused,
/// because hosts disagree on what it then means.
enum Reads : uint8_t { kNorm = 1, kScale = 2, kGroups = 4, kScoring = 8, kLimit = 16, kAlpha = 32 };
constexpr int kRouting = kNorm | kScale | kGroups;

/// The values are transformers' defaults, for settings that a configuration leaves out.
struct Family {
  std::string_view name;  ///< The model_type, without "_text".
  RoutingRule routing;
  RouterKind router = RouterKind::plain;
  int reads = 0;
  int dense_layers = 0;
  int hash_layers = 0;
  Activation activation;
  bool biased_and_interleaved = false;
  bool weights_on_input = false;
};

using enum Scoring;
using enum RouterKind;

constexpr Activation kClamped{.limit = 10};
constexpr Activation kOpenAi{.alpha = 1.702F, .beta = 1, .limit = 7};
constexpr RoutingRule kDeepSeek{sigmoid, true, 2.5, 8, 4};

constexpr auto kFamilies = std::to_array<Family>({
    {"deepseek_v3", kDeepSeek, selection_bias, kRouting, 3},
    {"deepseek_v32", kDeepSeek, selection_bias, kRouting, 3},
    {"deepseek_v4",
     {sqrt_softplus, true, 1.5},
     selection_bias,
     kScale | kScoring | kLimit,
     0,
     3,
     kClamped},
    {"deepseek_v41",
     {sqrt_softplus, true, 1.5},
     selection_bias,
     kScale | kScoring | kLimit,
     0,
     0,
     kClamped},
    {"gemma4", {.rms_epsilon = 1e-6F}, normalized, 0, 0, 0, {ActivationKind::geglu}},
    {"glm4_moe", {sigmoid}, selection_bias, kRouting, 1},
    {"glm4_moe_lite", {sigmoid, true, 1.8F}, selection_bias, kRouting, 1},
    {"glm4v_moe", {sigmoid}, selection_bias, kRouting, 1},
    {"glm5_next", {sigmoid, true, 2.5}, selection_bias, kRouting | kLimit, 3, 0, kClamped},
    {"glm_moe_dsa", {sigmoid, true, 2.5}, selection_bias, kRouting, 3},
    {"gpt_oss", {}, logit_bias, kLimit, 0, 0, kOpenAi, true},
    {"kimi_k2", kDeepSeek, selection_bias, kRouting, 3},
    {"kimi_linear", {sigmoid, true, 2.446F}, selection_bias, kRouting, 1},
    {.name = "llama4", .routing = {sigmoid, false}, .weights_on_input = true},
    {"minimax_m2", {sigmoid}, selection_bias},
    {"minimax_m3", {sigmoid, true, 2}, selection_bias, kScale | kLimit | kAlpha, 0, 0, kOpenAi},
    {"minimax_m3_vl", {sigmoid, true, 2}, selection_bias, kScale | kLimit | kAlpha, 0, 0, kOpenAi},
    {"mistral4", {}, plain, kRouting},
    {"mixtral"},
    {"nemotron_h", {sigmoid}, selection_bias, kRouting, 0, 0, {ActivationKind::relu2}},
    {"olmoe", {softmax, false}, plain, kNorm},
    {"qwen2_moe", {softmax, false}, plain, kNorm},
    {"qwen3_5_moe"},
    {"qwen3_moe", {softmax, false}, plain, kNorm},
    {"qwen3_next", {}, plain, kNorm},
    {"qwen3_vl_moe"},
    {"qwen4_exp", {}, plain, kNorm},
});

/// Settings of other models that would change the result, and that no family here has.
constexpr std::array kForeignSettings{"zero_expert_num", "swiglu_limits",
                                      "moe_router_logit_softcapping", "router_logit_softcapping",
                                      "moe_apply_router_weight_on_input"};

const Family& find_family(const Setting& config) {
  const Setting type = text_config(config)["model_type"].or_else(config["model_type"]);
  std::string_view name = is_original_gpt_oss(config) ? "gpt_oss" : type.text();
  if (name.ends_with("_text")) name.remove_suffix(5);
  const auto* const found = std::ranges::find(kFamilies, name, &Family::name);
  if (found != kFamilies.end()) return *found;
  std::array<std::string_view, kFamilies.size()> names;
  std::ranges::transform(kFamilies, names.begin(), &Family::name);
  type.refuse(fmt::format("moe4 knows only these MoE families: {}", fmt::join(names, ", ")));
}

[[noreturn]] void refuse_for(const Family& family, const Setting& setting) {
  setting.refuse(fmt::format("moe4 does not implement that for {}", family.name));
}

/// Gives `field` the value read from `setting`, if the family allows that change.
template <class T>
void change(const Family& family, Reads permit, const Setting& setting, T& field, T value) {
  if (value != field && (family.reads & permit) == 0) refuse_for(family, setting);
  field = value;
}

Scoring read_scoring(const Setting& setting, Scoring fallback) {
  if (!setting) return fallback;
  if (setting.text() == "softmax") return softmax;
  if (setting.text() == "sigmoid") return sigmoid;
  if (setting.text() == "sqrtsoftplus") return sqrt_softplus;
  setting.refuse("must be softmax, sigmoid or sqrtsoftplus");
}

RoutingRule read_routing(const Family& family, const Setting& text) {
  RoutingRule rule = family.routing;
  // Python's None turns these off, where leaving them out gives the family's default.
  const auto is_none = [&](const char* key) { return text.json().contains(key) && !text[key]; };
  if (is_none("n_group")) rule.groups = rule.top_groups = 1;
  if (is_none("norm_topk_prob") && (family.reads & kNorm) != 0) rule.renormalize = false;
  const Setting scoring = text.any_of({"scoring_func", "moe_router_activation_func"});
  const Setting norm = text.any_of({"norm_topk_prob", "moe_renormalize"});
  const Setting scale = text["routed_scaling_factor"];
  const Setting groups = text.any_of({"n_group", "num_expert_group"});
  change(family, kScoring, scoring, rule.scoring, read_scoring(scoring, rule.scoring));
  change(family, kNorm, norm, rule.renormalize, norm.flag(rule.renormalize));
  change(family, kScale, scale, rule.scale, scale.number(rule.scale));
  if (!text["use_grouped_topk"].flag(true) && groups.count(rule.groups) > 1) {
    refuse_for(family, text["use_grouped_topk"]);
  }
  rule.top_groups = text["topk_group"].count(rule.top_groups);
  if (groups.count(rule.groups) == rule.top_groups) {
    rule.groups = rule.top_groups = 1;  // Every group wins.
  } else {
    change(family, kGroups, groups, rule.groups, groups.count(rule.groups));
  }
  if (text["gate_temp"].number(1) != 1) refuse_for(family, text["gate_temp"]);
  const Setting method = text["topk_method"];
  const bool biased = family.router == selection_bias;
  const bool greedy = method.text() == "greedy" && !biased && rule.groups == 1;
  if (method && method.text() != "noaux_tc" && !greedy) refuse_for(family, method);
  if (text["use_routing_bias"].flag(biased) != biased) refuse_for(family, text["use_routing_bias"]);
  if (family.router == normalized) rule.rms_epsilon = text["rms_norm_eps"].number(rule.rms_epsilon);
  return rule;
}

Activation read_activation(const Family& family, const Setting& text) {
  Activation activation = family.activation;
  const Setting setting =
      text["mlp_hidden_act"].or_else(text["hidden_activation"]).or_else(text["hidden_act"]);
  const std::string_view name = setting.text();
  // The others have their activation written into their code.
  const bool free = activation == Activation{activation.kind} && activation.gated();
  const auto names = [&](std::string_view one, std::string_view other) {
    return name == one || name == other;
  };
  if (free && names("silu", "swish")) {
    activation = {};
  } else if (free && names("gelu_pytorch_tanh", "gelu_new")) {
    activation = {ActivationKind::geglu};
  } else if (free && name == "situ") {
    activation = {ActivationKind::situ, text["activation_situ_beta"].number(0),
                  text["activation_situ_linear_beta"].number(0)};
  } else if (setting && !(activation.gated() ? names("silu", "swish") : name == "relu2") &&
             !(activation == kOpenAi && name == "swigluoai")) {
    refuse_for(family, setting);
  }
  if (!setting && text["activation_situ_beta"]) setting.refuse("activation_situ_beta is set");
  const Setting limit = text["swiglu_limit"];
  const Setting alpha = text["swiglu_alpha"];
  const float bound = limit.number(activation.limit);
  change(family, kLimit, limit, activation.limit, bound == 0 ? INFINITY : bound);
  change(family, kAlpha, alpha, activation.alpha, alpha.number(activation.alpha));
  return activation;
}

/// Reads whichever list a configuration has of what each layer is. Empty if it has none.
std::vector<LayerKind> read_layer_list(const Setting& text) {
  std::vector<LayerKind> layers;
  const auto add = [&](bool moe) { layers.push_back(moe ? LayerKind::moe : LayerKind::dense); };
  if (const Setting types = text["mlp_layer_types"].or_else(text["layers_block_type"])) {
    for (const Setting& type : types.items()) {
      add(type.text() == "sparse" || type.text() == "moe");
      if (type.text() == "hash_moe") layers.back() = LayerKind::hash_moe;
    }
  } else if (const Setting pattern = text["hybrid_override_pattern"]) {
    for (const char symbol : pattern.text().substr(0, kMaxLayers + 1)) add(symbol == 'E');
  } else if (text["moe_layer_freq"].json().is_array()) {
    for (const Setting& item : text["moe_layer_freq"].items()) add(item.flag(false));
  }
  return layers;
}

std::vector<LayerKind> read_layers(const Family& family, const Setting& text) {
  std::vector<LayerKind> layers = read_layer_list(text);
  const Setting depth = text["num_hidden_layers"];
  const int count = layers.empty() ? depth.count() : depth.count(static_cast<int>(layers.size()));
  if (count > kMaxLayers) depth.refuse(fmt::format("the limit is {} layers", kMaxLayers));
  if (!layers.empty()) {
    if (count > std::ssize(layers)) depth.refuse(fmt::format("only {} are listed", layers.size()));
    layers.resize(count);
    return layers;
  }

  const int dense = text["first_k_dense_replace"].count(family.dense_layers);
  const int hashed = text["num_hash_layers"].count(family.hash_layers);
  const int period = std::max(text["moe_layer_freq"].count(1), 1);
  const int step =
      std::max(text.any_of({"decoder_sparse_step", "interleave_moe_layer_step"}).count(1), 1);
  const auto listed = [&](std::string_view key) {
    std::vector<bool> found(count);
    for (const Setting& item : text[key].items()) {
      if (item.count() < count) found[item.count()] = true;
    }
    return found;
  };
  const std::vector<bool> only_mlp = listed("mlp_only_layers");
  const std::vector<bool> named = listed("moe_layers");
  for (int i = 0; i < count; ++i) {
    const bool regular = i >= dense && i % period == 0 && (i + 1) % step == 0 && !only_mlp[i];
    const LayerKind kind = i < hashed ? LayerKind::hash_moe : LayerKind::moe;
    layers.push_back((text["moe_layers"] ? named[i] : regular) ? kind : LayerKind::dense);
  }
  return layers;
}

}  // namespace

Setting text_config(const Setting& config) { return config["text_config"].or_else(config); }

bool is_original_gpt_oss(const Setting& config) {
  return !config["model_type"] && config["experts_per_token"] && config["num_experts"];
}

Architecture read_architecture(const Setting& config) {
  const Family& family = find_family(config);
  const Setting text = text_config(config);
  for (const char* key : kForeignSettings) {
    if (text[key] && text[key].json() != 0 && text[key].json() != false)
      refuse_for(family, text[key]);
  }
  const Setting experts = text.any_of({"num_local_experts", "num_experts", "n_routed_experts"});
  if (!text["enable_moe_block"].flag(true) || experts.count(0) == 0) {
    experts.refuse("moe4 runs MoE layers, and this is a dense model");
  }
  const int width = text["hidden_size"].count();
  const int latent = text.any_of({"moe_latent_size", "routed_expert_hidden_size"}).count(0);
  // gpt-oss has the last of these too, which transformers neither reads nor keeps in step.
  const Setting top_k =
      text.any_of({"num_experts_per_tok", "num_experts_per_token", "top_k_experts"});
  const LayerSpec spec{
      .experts = experts.count(),
      .top_k = (top_k || !text["experts_per_token"] ? top_k : text["experts_per_token"]).count(),
      .hidden = latent > 0 ? latent : width,
      .intermediate = text["moe_intermediate_size"].or_else(text["intermediate_size"]).count(),
      .activation = read_activation(family, text),
      .has_bias = family.biased_and_interleaved,
      .weights_on_input = family.weights_on_input,
      .routing = read_routing(family, text)};
  return {family.name,
          spec,
          width,
          family.router,
          family.biased_and_interleaved,
          read_layers(family, text)};
}

}  // namespace moe4
