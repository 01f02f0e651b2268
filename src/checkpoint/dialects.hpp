// Quantisation dialects: how each producer's configuration says that a model is FP4.
#pragma once

#include <string_view>

#include "checkpoint/settings.hpp"
#include "moe4/spec.hpp"

namespace moe4 {

inline constexpr std::string_view kNeedsFp4 = "moe4 needs NVFP4 or MXFP4 experts";

/// A configuration picks modules by pattern, and may disagree with itself. So it only says what to
/// expect: the tensors of each layer decide whether that layer is FP4, and in which format.
struct Dialect {
  std::string_view name;
  Format format = Format::mxfp4;
};

/// Refuses a model that has no FP4 weights, or that needs more than its weights to be right.
/// `modelopt` is the content of hf_quant_config.json, if there is one.
Dialect read_dialect(const Setting& config, const Setting& modelopt);

}  // namespace moe4
