#include "cli/subject.hpp"
#include "device/platform.hpp"
#include "moe4/support.hpp"

namespace moe4::cli {
namespace {

Json or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }

Json describe_machine(const Arguments& arguments) {
  const BuildInfo build = build_info();
  arguments.say("build    moe4 {}, kernels {}, {}", build.version, build.kernel_version,
                build.cuda_version.empty()
                    ? "without CUDA"
                    : fmt::format("CUDA {} for {}", build.cuda_version, build.cuda_targets));
  const std::string driver = driver_version();
  if (!driver.empty()) arguments.say("driver   CUDA {}", driver);
  Gpus gpus = find_gpus();
  if (!gpus.obstacle.empty()) arguments.say("cuda     {}", gpus.obstacle);
  Json report{{"build",
               {{"version", build.version},
                {"kernel_version", build.kernel_version},
                {"cuda_version", or_null(build.cuda_version)},
                {"cuda_targets", or_null(build.cuda_targets)}}},
              {"driver", or_null(driver)},
              {"cuda_obstacle", or_null(gpus.obstacle)}};
  gpus.devices.push_back(describe({}));
  for (const DeviceInfo& info : gpus.devices) {
    const std::string cores = info.device.kind == DeviceKind::cpu
                                  ? fmt::format("{} threads", info.multiprocessors)
                                  : fmt::format("SM {}.{}, {} SMs", info.capability / 10,
                                                info.capability % 10, info.multiprocessors);
    arguments.say("{:8} {}, {}, {}", to_string(info.device), info.name, cores,
                  gigabytes(static_cast<double>(info.memory)));
    report["devices"].push_back(as_json(info));
  }
  return report;
}

}  // namespace

Json doctor(const Arguments& arguments) {
  const CheckpointInfo model = describe_model(arguments);
  Json report = describe_machine(arguments);
  const DeviceInfo device = choose_device(arguments, model.spec);
  const auto [spec, experts] = local_share(arguments, model.spec);
  const Support support = query_support(spec, experts, device, arguments.options.engine);
  report.update(
      {{"model", model.family}, {"spec", as_json(model.spec)}, {"device", as_json(device)}});

  arguments.say("\n{} ({})\non {}:", model.family, summary(model.spec), device.name);
  for (const auto& [name, refusal] : support.backends) {
    arguments.say("  {:10} {}", name,
                  refusal                   ? "no: " + *refusal
                  : name == support.backend ? "yes, chosen"
                                            : "yes");
    report["backends"].push_back({{"name", name}, {"refusal", or_null(refusal.value_or(""))}});
  }
  report.update({{"backend", or_null(support.backend.value_or(""))},
                 {"expert_bytes", nullptr},
                 {"fits", nullptr},
                 {"ok", support.backend.has_value()}});
  if (!support.backend) {
    arguments.say(
        "\nThis build cannot run the layer there{}.",
        build_info().cuda_version.empty() && device.capability != 0 ? ": it has no CUDA code" : "");
    return report;
  }

  const Engine engine(spec, experts, device, arguments.options.engine);
  const size_t bytes = engine.expert_bytes() * experts * model.moe_layers.size();
  report["expert_bytes"] = bytes;
  std::string verdict;
  if (device.memory != 0) {
    report["fits"] = bytes <= device.memory;
    verdict = fmt::format(", which {} in the device's {}",
                          bytes <= device.memory ? "fits" : "does not fit",
                          gigabytes(static_cast<double>(device.memory)));
  }
  arguments.say("\nThe experts of its {} MoE layers take {}{}.", model.moe_layers.size(),
                gigabytes(static_cast<double>(bytes)), verdict);
  return report;
}

}  // namespace moe4::cli
