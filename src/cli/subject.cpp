#include "cli/subject.hpp"

#include <algorithm>
#include <numeric>

#include "device/platform.hpp"
#include "fail.hpp"
#include "layer/sharding.hpp"
#include "moe4/models.hpp"
#include "moe4/random.hpp"
#include "moe4/support.hpp"

namespace moe4::cli {

CheckpointInfo describe_model(const Arguments& arguments) {
  if (!arguments.checkpoint.empty()) return Checkpoint(arguments.checkpoint).info();
  CheckpointInfo info{
      .family = arguments.model, .dialect = "random", .spec = model_spec(arguments.model)};
  info.router_input = info.spec.hidden;
  info.moe_layers.resize(model_moe_layers(arguments.model));
  std::iota(info.moe_layers.begin(), info.moe_layers.end(), 0);
  info.bytes = stored_bytes(info.spec) * std::ssize(info.moe_layers);
  return info;
}

Gpus find_gpus() {
  Gpus gpus;
  try {
    const int count = platform(DeviceKind::cuda).device_count();
    for (int i = 0; i < count; ++i) gpus.devices.push_back(describe({DeviceKind::cuda, i}));
  } catch (const Error& error) {
    gpus.obstacle = error.what();
  }
  return gpus;
}

std::pair<LayerSpec, int> local_share(const Arguments& arguments, const LayerSpec& spec) {
  return {shard_spec(spec, arguments.options.tp),
          count_local(local_indices(spec, arguments.options))};
}

DeviceInfo choose_device(const Arguments& arguments, const LayerSpec& spec) {
  if (!arguments.assume.empty()) return assume_device(arguments.assume);
  if (!arguments.device.empty()) return describe(parse_device(arguments.device));
  const auto [local_spec, experts] = local_share(arguments, spec);
  const auto serves = [&, local_spec = local_spec, experts = experts](const DeviceInfo& device) {
    return query_support(local_spec, experts, device, arguments.options.engine).backend.has_value();
  };
  std::vector<DeviceInfo> devices = find_gpus().devices;
  devices.push_back(describe({}));
  const auto found = std::ranges::find_if(devices, serves);
  return found != devices.end() ? *found : devices.front();
}

std::string summary(const LayerSpec& spec) {
  return fmt::format("{}, top {} of {} experts, hidden {}, intermediate {}", to_string(spec.format),
                     spec.top_k, spec.experts, spec.hidden, spec.intermediate);
}

std::string gigabytes(double bytes) { return fmt::format("{:.4g} GB", bytes / 1e9); }

void warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) fmt::println(stderr, "moe4: warning: {}", warning);
}

Subject load_subject(const Arguments& arguments) {
  Json report;
  LayerWeights weights;
  std::string source;
  if (arguments.checkpoint.empty()) {
    weights = random_weights(model_spec(arguments.model));
    report["model"] = arguments.model;
    source = fmt::format("{} with random weights", arguments.model);
  } else {
    const Checkpoint checkpoint(arguments.checkpoint);
    const auto first_layer = [](const CheckpointInfo& info) {
      return (info.present_layers.empty() ? info.moe_layers : info.present_layers).front();
    };
    const int index = arguments.layer ? *arguments.layer : first_layer(checkpoint.info());
    weights = checkpoint.layer(index);
    report = {{"checkpoint", arguments.checkpoint}, {"layer", index}};
    source = fmt::format("layer {} of {}", index, arguments.checkpoint);
  }
  const DeviceInfo device = choose_device(arguments, weights.spec);
  arguments.say("{}: {}", source, summary(weights.spec));

  const double start = steady_seconds();
  Layer layer(weights, device, arguments.options);
  const double seconds = steady_seconds() - start;
  warn(take_cache_warnings(layer.engine()));
  arguments.say("backend {} on {} ({}), {} activations, loaded in {:.2f} s\n",
                layer.engine().backend(), to_string(device.device), device.name,
                arguments.activations, seconds);
  report.update({{"spec", as_json(weights.spec)},
                 {"device", as_json(device)},
                 {"backend", layer.engine().backend()},
                 {"activations", arguments.activations},
                 {"load_seconds", seconds}});
  return {std::move(weights), device, std::move(layer), std::move(report)};
}

std::vector<std::string> wanted_tactics(const Arguments& arguments, const Engine& engine,
                                        int64_t tokens) {
  if (arguments.tactic == "all") return engine.tactics(tokens);
  return {arguments.tactic.empty() ? engine.tactic_for(tokens).name : arguments.tactic};
}

}  // namespace moe4::cli
