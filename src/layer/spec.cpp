#include "moe4/spec.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "fail.hpp"
#include "moe4/engine.hpp"

namespace moe4 {
namespace {

template <size_t kCount>
struct Names {
  std::string_view what;
  std::array<std::string_view, kCount> values;
};

constexpr Names<2> names_of(Format /*tag*/) { return {"format", {"mxfp4", "nvfp4"}}; }
constexpr Names<3> names_of(Precision /*tag*/) { return {"activations", {"bf16", "fp8", "fp4"}}; }
constexpr Names<4> names_of(ActivationKind /*tag*/) {
  return {"activation", {"swiglu", "geglu", "situ", "relu2"}};
}
constexpr Names<3> names_of(Scoring /*tag*/) {
  return {"scoring", {"softmax", "sigmoid", "sqrt_softplus"}};
}
constexpr Names<7> names_of(DType /*tag*/) {
  return {"dtype", {"uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}};
}
constexpr Names<3> names_of(TacticOrigin /*tag*/) {
  return {"origin", {"default", "tuned", "nearest"}};
}

template <class Enum>
std::string_view name_of(Enum value) {
  return names_of(value).values.at(static_cast<size_t>(value));
}

void require_within(std::string_view field, int value, int most) {
  require(value >= 1 && value <= most, "{} is {}, but must be from 1 to {}", field, value, most);
}

void validate_width(std::string_view field, int value, Format format) {
  require_within(field, value, kMaxWidth);
  require(value % block_size(format) == 0, "{} is {}, but {} needs a multiple of {}", field, value,
          to_string(format), block_size(format));
}

void validate(const Activation& activation) {
  const auto [kind, alpha, beta, limit] = activation;
  require(std::isfinite(alpha) && std::isfinite(beta) && limit > 0,
          "the activation has alpha {}, beta {} and limit {}, but needs a finite alpha and beta "
          "and a positive limit",
          alpha, beta, limit);
  if (kind == ActivationKind::situ) {
    require(alpha > 0 && beta > 0 && std::isinf(limit),
            "situ has alpha {}, beta {} and limit {}, but takes a positive alpha and beta and no "
            "limit",
            alpha, beta, limit);
  } else if (kind != ActivationKind::swiglu) {
    require(activation == Activation{kind}, "{} takes no alpha, beta or limit, but has {}, {}, {}",
            to_string(kind), alpha, beta, limit);
  }
}

void validate(const RoutingRule& rule, int experts, int top_k) {
  require_within("groups", rule.groups, kMaxGroups);
  require_within("top_groups", rule.top_groups, rule.groups);
  require(experts % rule.groups == 0 && (rule.groups == 1 || experts >= 2 * rule.groups),
          "groups is {}, but must split the {} experts into equal groups of two or more",
          rule.groups, experts);
  require_within("top_k", top_k, std::min(kMaxTopK, experts / rule.groups * rule.top_groups));
  require(std::isfinite(rule.scale), "the routing scale is {}, but must be finite", rule.scale);
  require(rule.rms_epsilon >= 0, "rms_epsilon is {}, but cannot be negative", rule.rms_epsilon);
}

}  // namespace

void validate(const LayerSpec& spec) {
  require_within("experts", spec.experts, kMaxExperts);
  validate_width("hidden", spec.hidden, spec.format);
  validate_width("intermediate", spec.intermediate, spec.format);
  validate(spec.activation);
  validate(spec.routing, spec.experts, spec.top_k);
}

std::string_view to_string(Format value) { return name_of(value); }
std::string_view to_string(Precision value) { return name_of(value); }
std::string_view to_string(ActivationKind value) { return name_of(value); }
std::string_view to_string(Scoring value) { return name_of(value); }
std::string_view to_string(DType dtype) { return name_of(dtype); }
std::string_view to_string(TacticOrigin origin) { return name_of(origin); }

template <class Enum>
Enum parse(std::string_view name) {
  const auto [what, values] = names_of(Enum{});
  const auto found = std::ranges::find(values, name);
  require(found != values.end(), "{} is '{}', but must be one of: {}", what, name,
          fmt::join(values, ", "));
  return static_cast<Enum>(found - values.begin());
}

template Format parse(std::string_view);
template Precision parse(std::string_view);
template ActivationKind parse(std::string_view);
template Scoring parse(std::string_view);
template DType parse(std::string_view);

}  // namespace moe4
