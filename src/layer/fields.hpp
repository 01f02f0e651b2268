// The named fields of the plain structs, for JSON and for Python.
#pragma once

#include <fmt/format.h>

#include <charconv>
#include <concepts>

#include "moe4/device.hpp"
#include "moe4/spec.hpp"

namespace moe4 {

template <class T, class Struct>
concept MaybeConst = std::same_as<std::remove_const_t<T>, Struct>;

void for_each_field(MaybeConst<Activation> auto& activation, auto visit) {
  visit("kind", activation.kind);
  visit("alpha", activation.alpha);
  visit("beta", activation.beta);
  visit("limit", activation.limit);
}

void for_each_field(MaybeConst<RoutingRule> auto& rule, auto visit) {
  visit("scoring", rule.scoring);
  visit("renormalize", rule.renormalize);
  visit("scale", rule.scale);
  visit("groups", rule.groups);
  visit("top_groups", rule.top_groups);
  visit("rms_epsilon", rule.rms_epsilon);
}

void for_each_field(MaybeConst<LayerSpec> auto& spec, auto visit) {
  visit("format", spec.format);
  visit("experts", spec.experts);
  visit("top_k", spec.top_k);
  visit("hidden", spec.hidden);
  visit("intermediate", spec.intermediate);
  visit("activation", spec.activation);
  visit("has_bias", spec.has_bias);
  visit("weights_on_input", spec.weights_on_input);
  visit("routing", spec.routing);
}

void for_each_field(MaybeConst<DeviceInfo> auto& info, auto visit) {
  visit("device", info.device);
  visit("name", info.name);
  visit("capability", info.capability);
  visit("multiprocessors", info.multiprocessors);
  visit("shared_memory", info.shared_memory);
  visit("memory", info.memory);
  visit("l2_cache", info.l2_cache);
  visit("bytes_per_second", info.bytes_per_second);
  visit("cycles_per_second", info.cycles_per_second);
}

template <class T>
concept Record = requires(T& value) { for_each_field(value, [](const char*, auto&) {}); };

/// The double with the same shortest digits, so that 1.702F reads 1.702 and not 1.7020000219.
inline double widen(float value) {
  const std::string digits = fmt::to_string(value);
  double wide = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), wide);
  return wide;
}

}  // namespace moe4
