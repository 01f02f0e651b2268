#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "moe4/spec.hpp"

namespace moe4 {

/// The well-known models whose shapes are built in, such as "gpt-oss-20b".
std::vector<std::string_view> model_names();

/// The MoE layer of one of model_names(), in the format that the model is usually served in.
LayerSpec model_spec(std::string_view name);

/// How many MoE layers that model has, not counting multi-token prediction.
int model_moe_layers(std::string_view name);

/// The bytes of all of a layer's codes and block scales.
int64_t stored_bytes(const LayerSpec& spec);

}  // namespace moe4
