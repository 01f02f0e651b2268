#include "checkpoint/dialects.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/families.hpp"
#include "checkpoint/file.hpp"

namespace moe4 {
namespace {

constexpr auto kModelOptAlgorithms = std::to_array<std::pair<std::string_view, Format>>({
    {"NVFP4", Format::nvfp4},
    {"W4A16_NVFP4", Format::nvfp4},
    {"NVFP4_AWQ", Format::nvfp4},
    {"W4A8_NVFP4_FP8", Format::nvfp4},
    {"MXFP4", Format::mxfp4},
    {"W4A16_MXFP4", Format::mxfp4},
    {"W4A8_MXFP4_FP8", Format::mxfp4},
});

/// Calls visit(key, member) for each member of an object that may be absent.
template <class Visit>
void for_each_member(const Setting& object, Visit visit) {
  if (!object) return;
  if (!object.json().is_object()) object.refuse("must be an object");
  for (const auto& item : object.json().items()) visit(item.key(), object[item.key()]);
}

Dialect read_modelopt(const Setting& quantization) {
  const Setting algorithm = quantization["quant_algo"];
  std::set<std::string_view> used;
  for_each_member(quantization["quantized_layers"],
                  [&](std::string_view name, const Setting& entry) {
                    if (name.find(".experts") != std::string_view::npos)
                      used.insert(entry["quant_algo"].text());
                  });
  if (algorithm.text() != "MIXED_PRECISION") used = {algorithm.text()};
  for (const auto& [name, format] : kModelOptAlgorithms) {
    if (used.contains(name)) return {"modelopt", format};
  }
  algorithm.refuse(fmt::format("{}, and these are {}", kNeedsFp4, used));
}

/// Transforms of the weights alone are already folded in.
void refuse_online_transforms(const Setting& transforms) {
  for_each_member(transforms["config_groups"], [](std::string_view /*name*/, const Setting& group) {
    for (const Setting& use : group["apply"].items()) {
      const Setting location = use["location"];
      if (location.text() == "input" || location.text() == "output") {
        location.refuse("moe4 does not transform activations");
      }
    }
  });
}

Dialect read_compressed_tensors(const Setting& quantization) {
  refuse_online_transforms(quantization["transform_config"]);
  std::set<std::string> found;
  std::optional<Format> format;
  for_each_member(quantization["config_groups"],
                  [&](std::string_view /*name*/, const Setting& group) {
                    const Setting weights = group["weights"];
                    const bool floating = weights["type"].text() == "float";
                    const int bits = weights["num_bits"].count(0);
                    if (weights) found.insert(fmt::format("{}{}", floating ? "FP" : "INT", bits));
                    if (!floating || bits != 4) return;
                    const Setting size = weights["group_size"];
                    if (size.count() != 16 && size.count() != 32)
                      size.refuse("FP4 blocks are of 16 or 32");
                    if (!weights["symmetric"].flag(true))
                      weights["symmetric"].refuse("FP4 has no zero point");
                    format = size.count() == 16 ? Format::nvfp4 : Format::mxfp4;
                  });
  if (!format) {
    quantization["format"].refuse(
        fmt::format("{}, and these weights are {}", kNeedsFp4, fmt::join(found, " and ")));
  }
  return {"compressed-tensors", *format};
}

/// For NVFP4, `weight` lists two stages: the weights', and then their scales'.
std::optional<Format> quark_format(const Setting& weight) {
  const std::vector<Setting> stages =
      weight.json().is_array() ? weight.items() : std::vector{weight};
  if (stages.empty() || stages[0]["dtype"].text() != "fp4") return std::nullopt;
  const int size = stages[0]["group_size"].count(0);
  if (stages.size() == 1 && size == 32 && stages[0]["scale_format"].text() == "e8m0") {
    return Format::mxfp4;
  }
  if (stages.size() == 2 && size == 16 && stages[1]["dtype"].text() == "fp8_e4m3") {
    return Format::nvfp4;
  }
  return std::nullopt;
}

Dialect read_quark(const Setting& quantization) {
  for (const Setting& step : quantization["algo_config"].items()) {
    for (const char* key : {"online_r1_rotation", "r4"}) {
      if (step[key].flag(false)) step[key].refuse("moe4 does not rotate activations");
    }
  }
  const Setting weight = quantization["global_quant_config"]["weight"];
  std::optional<Format> format = quark_format(weight);
  for_each_member(quantization["layer_quant_config"],
                  [&](std::string_view /*name*/, const Setting& layer) {
                    if (!format) format = quark_format(layer["weight"]);
                  });
  if (!format) {
    (weight.json().is_object() && weight["dtype"].text() != "fp4" ? weight["dtype"] : weight)
        .refuse(kNeedsFp4);
  }
  return {"quark", *format};
}

}  // namespace

Dialect read_dialect(const Setting& config, const Setting& modelopt) {
  if (is_original_gpt_oss(config)) return {"gpt-oss-original"};
  const Setting text = text_config(config);
  const Setting quantization = config["quantization_config"].or_else(text["quantization_config"]);
  const Setting method = quantization["quant_method"];
  if (method.text() == "compressed-tensors") return read_compressed_tensors(quantization);
  if (method.text() == "quark") return read_quark(quantization);
  // A re-export keeps the keys of the model that it came from, so ModelOpt's own come first.
  for (const Setting& place :
       {modelopt["quantization"], modelopt, quantization["quantization"], quantization}) {
    if (place["quant_algo"]) return read_modelopt(place);
  }
  if (method.text() == "mxfp4") return {"gpt-oss"};
  if (quantization["expert_dtype"].or_else(text["expert_dtype"]).text() == "fp4" ||
      quantization["store_dtype"].text() == "mxfp4") {
    return {"deepseek-v4"};
  }
  if (!quantization) {
    refuse(config.file(),
           "has no quantization_config, and no hf_quant_config.json is beside it: the model is "
           "unquantised, but {}",
           kNeedsFp4);
  }
  method.refuse(fmt::format(
      "{}: mxfp4, modelopt, compressed-tensors, quark, or fp8 with expert_dtype fp4", kNeedsFp4));
}

}  // namespace moe4
