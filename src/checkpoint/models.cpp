#include "moe4/models.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "fail.hpp"

namespace moe4 {
namespace {

struct Model {
  std::string_view name;
  int moe_layers;
  LayerSpec spec;
};

using enum Format;

constexpr Activation kSilu{};
constexpr Activation kClamped{.limit = 10};
constexpr Activation kOpenAi{.alpha = 1.702F, .beta = 1, .limit = 7};
constexpr Activation kSitu{ActivationKind::situ, 4, 25};
constexpr Activation kRelu2{ActivationKind::relu2};
constexpr Activation kGelu{ActivationKind::geglu};

constexpr RoutingRule kSoftmax{};
constexpr RoutingRule kTopSigmoid{.scoring = Scoring::sigmoid, .renormalize = false};

constexpr RoutingRule sigmoid(float scale, int groups = 1, int top_groups = 1) {
  return {Scoring::sigmoid, true, scale, groups, top_groups};
}

constexpr RoutingRule sqrt_softplus(float scale) { return {Scoring::sqrt_softplus, true, scale}; }

constexpr LayerSpec layer(Format format, int experts, int top_k, int hidden, int intermediate,
                          Activation activation = kSilu, RoutingRule routing = kSoftmax) {
  return {format, experts, top_k, hidden, intermediate, activation, false, false, routing};
}

constexpr LayerSpec gpt_oss(int experts) {
  return {mxfp4, experts, 4, 2880, 2880, kOpenAi, true, false, kSoftmax};
}

constexpr LayerSpec llama4(int experts) {
  return {nvfp4, experts, 1, 5120, 8192, kSilu, false, true, kTopSigmoid};
}

constexpr auto kModels = std::to_array<Model>({
    {"gpt-oss-20b", 24, gpt_oss(32)},
    {"gpt-oss-120b", 36, gpt_oss(128)},
    {"deepseek-v3", 58, layer(nvfp4, 256, 8, 7168, 2048, kSilu, sigmoid(2.5, 8, 4))},
    {"deepseek-v4-flash", 43, layer(mxfp4, 256, 6, 4096, 2048, kClamped, sqrt_softplus(1.5))},
    {"deepseek-v4-pro", 61, layer(mxfp4, 384, 6, 7168, 3072, kClamped, sqrt_softplus(2.5))},
    {"gemma-4-26b-a4b", 30, layer(nvfp4, 128, 8, 2816, 704, kGelu, {.rms_epsilon = 1e-6F})},
    {"glm-4.5-air", 45, layer(nvfp4, 128, 8, 4096, 1408, kSilu, sigmoid(1))},
    {"glm-4.7", 89, layer(nvfp4, 160, 8, 5120, 1536, kSilu, sigmoid(2.5))},
    {"glm-5", 75, layer(nvfp4, 256, 8, 6144, 2048, kSilu, sigmoid(2.5))},
    {"glm-5.3-flash", 42, layer(nvfp4, 288, 8, 4096, 2048, kClamped, sigmoid(2.5))},
    {"kimi-k2.5", 60, layer(nvfp4, 384, 8, 7168, 2048, kSilu, sigmoid(2.827F))},
    {"kimi-k3", 92, layer(mxfp4, 896, 16, 3584, 3072, kSitu, sigmoid(1))},
    {"llama-4-scout", 48, llama4(16)},
    {"llama-4-maverick", 24, llama4(128)},
    {"minimax-m2", 62, layer(nvfp4, 256, 8, 3072, 1536, kSilu, sigmoid(1))},
    {"minimax-m3", 57, layer(nvfp4, 128, 4, 6144, 3072, kOpenAi, sigmoid(2))},
    {"mistral-small-4", 36, layer(nvfp4, 128, 4, 4096, 2048)},
    {"mixtral-8x7b", 32, layer(nvfp4, 8, 2, 4096, 14336)},
    {"mixtral-8x22b", 56, layer(nvfp4, 8, 2, 6144, 16384)},
    {"nemotron-3-nano", 23, layer(nvfp4, 128, 6, 2688, 1856, kRelu2, sigmoid(2.5))},
    {"nemotron-3-super", 40, layer(nvfp4, 512, 22, 1024, 2688, kRelu2, sigmoid(5))},
    {"nemotron-3-ultra", 48, layer(nvfp4, 512, 22, 2048, 5120, kRelu2, sigmoid(5))},
    {"qwen3-30b-a3b", 48, layer(nvfp4, 128, 8, 2048, 768)},
    {"qwen3-235b", 94, layer(nvfp4, 128, 8, 4096, 1536)},
    {"qwen3-coder-480b", 62, layer(nvfp4, 160, 8, 6144, 2560)},
    {"qwen3-next-80b", 48, layer(nvfp4, 512, 10, 2048, 512)},
    {"qwen3.5-35b", 40, layer(nvfp4, 256, 8, 2048, 512)},
    {"qwen3.5-122b", 48, layer(nvfp4, 256, 8, 3072, 1024)},
    {"qwen3.5-397b", 60, layer(nvfp4, 512, 10, 4096, 1024)},
});

const Model& find_model(std::string_view name) {
  const auto* const found = std::ranges::find(kModels, name, &Model::name);
  require(found != kModels.end(), "the model is '{}', but must be one of: {}", name,
          fmt::join(model_names(), ", "));
  return *found;
}

}  // namespace

std::vector<std::string_view> model_names() {
  std::vector<std::string_view> names(kModels.size());
  std::ranges::transform(kModels, names.begin(), &Model::name);
  return names;
}

LayerSpec model_spec(std::string_view name) { return find_model(name).spec; }

int model_moe_layers(std::string_view name) { return find_model(name).moe_layers; }

int64_t stored_bytes(const LayerSpec& spec) {
  const int64_t matrices = spec.activation.gated() ? 3 : 2;
  const int64_t weights = matrices * spec.experts * spec.hidden * spec.intermediate;
  return weights / 2 + weights / block_size(spec.format);
}

}  // namespace moe4
