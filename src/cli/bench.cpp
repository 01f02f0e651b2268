#include <algorithm>
#include <cmath>

#include "cli/subject.hpp"
#include "moe4/models.hpp"
#include "tuning/workload.hpp"

namespace moe4::cli {
namespace {

constexpr int kGpuCalls = 8;
constexpr int kSamples = 5;
constexpr double kSampleSeconds = 0.05;

/// The rates that no kernel can beat. Either is 0 where it is unknown.
struct Ceiling {
  double latency = 0;
  double bytes_per_second = 0;
  double flops_per_second = 0;

  [[nodiscard]] double floor_seconds(double bytes, double flops) const {
    return std::max(bytes_per_second > 0 ? latency + bytes / bytes_per_second : 0,
                    flops_per_second > 0 ? flops / flops_per_second : 0);
  }
};

/// An H100 SXM was measured to read at 3.12 TB/s after 1.3 us, and to multiply BF16 at 800 TFLOP/s.
/// Other GPUs get the same share of their nominal bandwidth, but only Hopper a rate of arithmetic.
Ceiling ceiling_of(const Arguments& arguments, const DeviceInfo& device) {
  Ceiling ceiling;
  if (device.device.kind == DeviceKind::cuda) {
    ceiling = {1.3e-6, device.bytes_per_second * 3.12 / 3.352};
  }
  if (device.capability == 90) {
    const double lanes = arguments.options.engine.activations == Precision::bf16 ? 1 : 2;
    ceiling.flops_per_second =
        lanes * 800e12 * device.multiprocessors * device.cycles_per_second / (132 * 1.98e9);
  }
  if (arguments.terabytes_per_second > 0)
    ceiling.bytes_per_second = 1e12 * arguments.terabytes_per_second;
  if (arguments.teraflops > 0) ceiling.flops_per_second = 1e12 * arguments.teraflops;
  return ceiling;
}

/// On a GPU, each call has its own copy of the weights, as a model's layers do, if they fit.
Workload::Capacity capacity_for(const Engine& engine, int64_t tokens) {
  const Device device = engine.device();
  const int calls = device.kind == DeviceKind::cuda ? kGpuCalls : 1;
  const size_t spare_copies = platform(device.kind).free_memory(device.index) / 3 * 2 /
                              (engine.local_experts() * engine.expert_bytes());
  const size_t wanted = std::max(calls, copies_for_cold_cache(engine));
  return {tokens, static_cast<int>(std::min(wanted, 1 + spare_copies)), calls};
}

double median_seconds(const Replay& replay, int calls) {
  const int times = static_cast<int>(std::clamp(kSampleSeconds / (replay(1) * calls), 1.0, 1e4));
  std::vector<double> samples(kSamples);
  std::ranges::generate(samples, [&] { return replay(times); });
  return median(samples);
}

}  // namespace

Json bench(const Arguments& arguments) {
  Subject subject = load_subject(arguments);
  const Engine& engine = subject.layer.engine();
  const LayerSpec& spec = engine.spec();
  std::vector<int64_t> sizes = arguments.tokens;
  if (sizes.empty()) {
    sizes = {1, 4, 16, 64, 256};
    if (engine.device().kind == DeviceKind::cuda) sizes.insert(sizes.end(), {1024, 4096, 16384});
    if (engine.backend() == "reference") sizes.resize(2);
  }
  const Workload::Capacity capacity = capacity_for(engine, std::ranges::max(sizes));
  Workload workload(engine, subject.layer.experts().weights, capacity, allocate, nullptr);
  const Ceiling ceiling = ceiling_of(arguments, subject.device);
  const double expert_bytes = static_cast<double>(stored_bytes(spec)) / spec.experts;
  const double expert_weights =
      (spec.activation.gated() ? 3.0 : 2.0) * spec.hidden * spec.intermediate;

  subject.report["copies"] = capacity.copies;
  arguments.say("{:>7} {:>11} {:>7} {:>8} {:>9}  {}", "tokens", "us", "TB/s", "TFLOP/s", "of floor",
                "tactic");
  for (const int64_t tokens : sizes) {
    const int calls = std::max(capacity.batches, workload.calls_for_cold_cache(tokens));
    workload.prepare(tokens, calls);
    const double bytes =
        workload.touched_experts() * expert_bytes + 4.0 * static_cast<double>(tokens) * spec.hidden;
    const double flops = 2 * workload.local_slots() * expert_weights;
    const double floor = ceiling.floor_seconds(bytes, flops);
    const TacticChoice chosen = engine.tactic_for(tokens);
    for (const std::string& tactic : wanted_tactics(arguments, engine, tokens)) {
      const double seconds = median_seconds(workload.record(tactic, steady_seconds), calls);
      const std::string_view origin = tactic == chosen.name ? to_string(chosen.origin) : "forced";
      arguments.say("{:7} {:11.1f} {:7.3f} {:8.2f} {:>9}  {} ({})", tokens, 1e6 * seconds,
                    bytes / seconds / 1e12, flops / seconds / 1e12,
                    floor > 0 ? fmt::format("{:.0f}%", 100 * floor / seconds) : "-", tactic,
                    origin);
      subject.report["results"].push_back(
          {{"tokens", tokens},
           {"tactic", tactic},
           {"origin", origin},
           {"microseconds", 1e6 * seconds},
           {"terabytes_per_second", bytes / seconds / 1e12},
           {"teraflops", flops / seconds / 1e12},
           {"share_of_floor", floor > 0 ? Json(floor / seconds) : Json()}});
    }
  }
  return subject.report;
}

}  // namespace moe4::cli
