#include <fmt/ranges.h>

#include "cli/subject.hpp"

namespace moe4::cli {
namespace {

/// Such as "0-2, 5".
std::string as_ranges(const std::vector<int>& numbers) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    runs.push_back(first == last ? fmt::to_string(numbers[first])
                                 : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return fmt::to_string(fmt::join(runs, ", "));
}

/// The first field's value, and the other fields that are not at their defaults.
template <Record T>
std::string settings(const T& record) {
  const Json fields = as_json(record);
  const Json defaults = as_json(T{});
  std::string text = fields.front();
  for (const auto& [name, value] : fields.items()) {
    if (!value.is_string() && value != defaults[name])
      text += fmt::format(", {} {}", name, value.dump());
  }
  return text;
}

}  // namespace

Json inspect(const Arguments& arguments) {
  const CheckpointInfo info = describe_model(arguments);
  const LayerSpec& spec = info.spec;
  const auto row = [&](std::string_view name, std::string_view value) {
    arguments.say("{:12} {}", name, value);
  };
  row("family", info.family);
  row("dialect", info.dialect);
  row("geometry", summary(spec) + (spec.has_bias ? ", biases" : ""));
  row("activation", settings(spec.activation));
  row("routing", fmt::format("{}, from {} columns{}", settings(spec.routing), info.router_input,
                             spec.weights_on_input ? ", weights on the input" : ""));
  row("MoE layers", as_ranges(info.moe_layers));
  if (!info.hash_layers.empty()) row("hash-routed", as_ranges(info.hash_layers));
  if (!arguments.checkpoint.empty()) {
    row("on disk", info.present_layers.empty() ? "none" : as_ranges(info.present_layers));
  }
  row("experts", gigabytes(static_cast<double>(info.bytes)));
  return {{"family", info.family},
          {"dialect", info.dialect},
          {"spec", as_json(spec)},
          {"router_input", info.router_input},
          {"moe_layers", info.moe_layers},
          {"hash_layers", info.hash_layers},
          {"present_layers", info.present_layers},
          {"bytes", info.bytes}};
}

}  // namespace moe4::cli
