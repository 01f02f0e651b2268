#pragma once

#include <limits>
#include <string>
#include <string_view>

namespace moe4 {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxGroups = 32;
inline constexpr int kMaxWidth = 1 << 16;  ///< Of hidden, intermediate and the router's input.

enum class Format {
  mxfp4,  ///< E2M1 codes, with an E8M0 scale for every 32.
  nvfp4,  ///< E2M1 codes, with an E4M3 scale for every 16 and an FP32 scale for the matrix.
};

constexpr int block_size(Format format) { return format == Format::mxfp4 ? 32 : 16; }

/// The precision that activations may be rounded to.
enum class Precision { bf16, fp8, fp4 };

enum class ActivationKind {
  swiglu,  ///< g * sigmoid(alpha * g) * (u + beta), with g at most `limit` and u within +-`limit`.
  geglu,   ///< gelu_tanh(g) * u.
  situ,    ///< alpha * tanh(g / alpha) * sigmoid(g) * beta * tanh(u / beta).
  relu2,   ///< max(u, 0)^2. The experts have no gate matrix.
};

struct Activation {
  ActivationKind kind = ActivationKind::swiglu;
  float alpha = 1;
  float beta = 0;
  float limit = std::numeric_limits<float>::infinity();

  [[nodiscard]] constexpr bool gated() const { return kind != ActivationKind::relu2; }
  bool operator==(const Activation&) const = default;
};

enum class Scoring { softmax, sigmoid, sqrt_softplus };

/// How logits become expert ids and weights.
struct RoutingRule {
  Scoring scoring = Scoring::softmax;
  bool renormalize = true;  ///< Divide a token's weights by their sum.
  float scale = 1;          ///< Then multiply them by this.
  int groups = 1;           ///< Groups are ranked by the sum of their two best biased scores.
  int top_groups = 1;       ///< Experts are chosen within this many groups.
  float rms_epsilon = 0;    ///< If positive, the router's input is first divided by its RMS.

  bool operator==(const RoutingRule&) const = default;
};

/// Everything about a layer except its weights.
struct LayerSpec {
  Format format = Format::mxfp4;
  int experts = 0;
  int top_k = 0;
  int hidden = 0;
  int intermediate = 0;
  Activation activation;
  bool has_bias = false;          ///< The experts' matrices may have biases.
  bool weights_on_input = false;  ///< A routing weight scales the expert's input, not its output.
  RoutingRule routing;

  bool operator==(const LayerSpec&) const = default;
};

/// Throws unless every field is within moe4's limits.
void validate(const LayerSpec& spec);

std::string_view to_string(Format value);
std::string_view to_string(Precision value);
std::string_view to_string(ActivationKind value);
std::string_view to_string(Scoring value);

/// The inverse of to_string, for the four enumerations above and DType.
template <class Enum>
Enum parse(std::string_view name);

}  // namespace moe4
