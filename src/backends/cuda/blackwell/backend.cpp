#include <fmt/format.h>

#include <mutex>
#include <set>

#include "backends/cuda/blackwell/self_check.hpp"
#include "backends/cuda/blackwell/steps.hpp"
#include "backends/cuda/blackwell/with_format.hpp"
#include "backends/cuda/cuda_backend.hpp"
#include "backends/cuda/router.hpp"
#include "backends/cuda/runtime.hpp"
#include "backends/cuda/upload.hpp"
#include "device/targets.hpp"

namespace moe4::cuda::blackwell {
namespace {

constexpr std::string_view kTargets = MOE4_BLACKWELL_TARGETS;
constexpr std::string_view kSm100Targets = MOE4_SM100_TARGETS;
constexpr std::string_view kSm120Targets = MOE4_SM120_TARGETS;
constexpr bool kHasStandIn = MOE4_BLACKWELL_STAND_IN;

template <Family kFamily>
GroupedGemm gemm_of(Format format) {
  return with_format(format, [](auto constant) { return cutlass_gemm<kFamily, constant>(); });
}

/// For a device that kTargets has code for. A build lacks the products of targets that it omits.
GroupedGemm gemm_for([[maybe_unused]] const Problem& problem) {
  if constexpr (!kSm100Targets.empty()) {
    if (code_capability(kSm100Targets, problem.device) != 0) {
      return gemm_of<Family::sm100>(problem.spec.format);
    }
  }
  if constexpr (!kSm120Targets.empty()) {
    if (code_capability(kSm120Targets, problem.device) != 0) {
      return gemm_of<Family::sm120>(problem.spec.format);
    }
  }
  if constexpr (kHasStandIn) return stand_in_gemm(problem.spec.format);
  throw std::logic_error("blackwell was given a problem that it refuses");
}

class UncheckedBackend : public Backend {
 public:
  [[nodiscard]] std::string_view name() const final { return "blackwell"; }

  [[nodiscard]] std::optional<std::string> refusal(const Problem& problem) const final {
    const DeviceInfo& device = problem.device;
    const int major = device.capability / 10;
    if (device.device.kind == DeviceKind::cuda && major != 10 && major != 12 && !kHasStandIn) {
      return fmt::format("needs the FP4 tensor cores of SM 10.x or 12.x, but this is SM {}.{}",
                         major, device.capability % 10);
    }
    const bool has_code = code_capability(kTargets, device) != 0;
    const size_t shared_bytes = has_code ? gemm_for(problem).shared_bytes : 0;
    if (auto reason = device_refusal(device, kTargets, shared_bytes)) return reason;
    if (problem.activations != Precision::fp4) return "has only fp4 activations";
    return std::nullopt;
  }

  [[nodiscard]] size_t expert_bytes(const Problem& problem) const final {
    return ExpertLayout(problem.spec).bytes();
  }

  void pack(const Problem& problem, const ExpertSource& source, std::span<const int> rows,
            std::byte* packed, Stream stream) const override {
    if constexpr (!kTargets.empty()) {
      const auto pack_row = [&](const ExpertWeights& weights, int row, Stream channel) {
        pack_expert(problem, weights, packed + row * expert_bytes(problem), channel);
      };
      upload_experts(problem, source, rows, pack_row, stream);
    }
  }

  [[nodiscard]] std::vector<Tactic> tactics(const Problem& /*problem*/) const final {
    return {{.name = "fp4-128x128"}};
  }

  [[nodiscard]] size_t scratch_bytes(const Problem& problem, int64_t tokens) const final {
    return CallScratch(problem, tokens, nullptr).bytes +
           gemm_for(problem).workspace_bytes(problem.device);
  }

  void run(const Problem& problem, const Tactic& /*tactic*/, const Job& job) const final {
    if constexpr (!kTargets.empty()) {
      const DeviceScope scope(problem.device.device.index);
      const GroupedGemm gemm = gemm_for(problem);
      const CallScratch scratch(problem, job.slots.tokens, job.scratch);
      const Call call{job.packed, ExpertLayout(problem.spec), scratch};
      sort_slots(problem, job, scratch.sort, CallScratch::kMaxGroupRows);
      describe_groups(problem, job, call);
      quantize_tokens(problem, job, call);
      gemm.up(scratch.up.groups, scratch.workspace, problem.device, job.stream);
      quantize_activated(problem, job, call);
      gemm.down(scratch.down.groups, scratch.workspace, problem.device, job.stream);
      combine_sums(problem, job, call);
    }
  }

  void route(const Problem& problem, const RoutingJob& job) const final {
    const DeviceScope scope(problem.device.device.index);
    run_router(problem, job);
  }
};

/// Takes no weights until the device has passed the self-check for their format.
class BlackwellBackend final : public UncheckedBackend {
 public:
  void pack(const Problem& problem, const ExpertSource& source, std::span<const int> rows,
            std::byte* packed, Stream stream) const override {
    check_once(problem, stream);
    UncheckedBackend::pack(problem, source, rows, packed, stream);
  }

 private:
  void check_once(const Problem& problem, Stream stream) const {
    const std::scoped_lock lock(mutex_);
    const std::pair key(problem.device.device.index, problem.spec.format);
    if (passed_.contains(key)) return;
    self_check(UncheckedBackend(), problem.spec.format, problem.device, stream);
    passed_.insert(key);
  }

  mutable std::mutex mutex_;
  mutable std::set<std::pair<int, Format>> passed_;
};

}  // namespace
}  // namespace moe4::cuda::blackwell

const moe4::Backend& moe4::cuda::blackwell_backend() {
  static const blackwell::BlackwellBackend backend;
  return backend;
}
