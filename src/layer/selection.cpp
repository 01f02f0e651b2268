#include "layer/selection.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "fail.hpp"
#include "moe4/support.hpp"

namespace moe4 {
namespace {

std::optional<std::string> refusal_of(const Backend& backend, const Problem& problem,
                                      const EngineOptions& options) {
  if (auto refusal = backend.refusal(problem)) return refusal;
  const int64_t chunk = largest_chunk(backend, problem);
  if (chunk == 0) {
    return fmt::format("needs {} bytes of scratch for one token, but the limit is {}",
                       backend.scratch_bytes(problem, 1), kMaxScratchBytes);
  }
  if (std::ranges::none_of(allowed_tactics(backend, problem, options),
                           [&](const Tactic& tactic) { return tactic.max_tokens >= chunk; })) {
    return fmt::format("has no {}tactic for {} tokens",
                       options.batch_invariant ? "batch-invariant " : "", chunk);
  }
  return std::nullopt;
}

bool is_wanted(std::string_view backend, const EngineOptions& options) {
  return options.backend.empty() || options.backend == backend;
}

Support survey(const Problem& problem, const EngineOptions& options) {
  Support support;
  for (const Backend* backend : all_backends()) {
    const auto& [name, refusal] = support.backends.emplace_back(
        BackendSupport{std::string(backend->name()), refusal_of(*backend, problem, options)});
    if (!support.backend && !refusal && is_wanted(name, options)) support.backend = name;
  }
  const auto names = support.backends | std::views::transform(&BackendSupport::name);
  if (std::ranges::none_of(names, [&](const auto& name) { return is_wanted(name, options); })) {
    fail(ErrorKind::invalid_argument, "backend is '{}', but must be one of: {}{}", options.backend,
         fmt::join(names, ", "),
         build_info().cuda_version.empty() ? " (this build has no CUDA code)" : "");
  }
  return support;
}

}  // namespace

Problem make_problem(const LayerSpec& spec, int local_experts, const DeviceInfo& device,
                     const EngineOptions& options) {
  validate(spec);
  require(local_experts >= 1 && local_experts <= spec.experts,
          "this rank has {} experts, but must have from 1 to {}", local_experts, spec.experts);
  require(device.multiprocessors >= 1, "the device has {} multiprocessors, but needs at least 1",
          device.multiprocessors);
  return {spec, local_experts, options.activations, device};
}

int64_t largest_chunk(const Backend& backend, const Problem& problem) {
  // The rest of the limit is for the ids and weights that a layer's router writes.
  constexpr size_t kBudget = kMaxScratchBytes - (size_t{16} << 20);
  constexpr int64_t kMostTokens = 1 << 15;
  const auto sizes = std::views::iota(int64_t{1}, kMostTokens + 1);
  const auto too_many = std::ranges::partition_point(
      sizes, [&](int64_t tokens) { return backend.scratch_bytes(problem, tokens) <= kBudget; });
  return static_cast<int64_t>(too_many - sizes.begin());
}

std::vector<Tactic> allowed_tactics(const Backend& backend, const Problem& problem,
                                    const EngineOptions& options) {
  std::vector<Tactic> tactics = backend.tactics(problem);
  if (options.batch_invariant) {
    std::erase_if(tactics, [](const Tactic& tactic) { return !tactic.batch_invariant; });
  }
  return tactics;
}

Support query_support(const LayerSpec& spec, int local_experts, const DeviceInfo& device,
                      const EngineOptions& options) {
  return survey(make_problem(spec, local_experts, device, options), options);
}

const Backend& select_backend(const Problem& problem, const EngineOptions& options) {
  const Support support = survey(problem, options);
  if (support.backend) {
    return **std::ranges::find(all_backends(), *support.backend, &Backend::name);
  }
  std::vector<std::string> able;
  std::vector<std::string> reasons;
  for (const auto& [name, refusal] : support.backends) {
    if (!refusal) able.push_back(name);
    if (refusal && is_wanted(name, options))
      reasons.push_back(fmt::format("{} {}", name, *refusal));
  }
  fail(ErrorKind::unsupported, "cannot run this layer on {}: {}. Backends that can: {}",
       problem.device.name, fmt::join(reasons, "; "),
       able.empty() ? "none" : fmt::to_string(fmt::join(able, ", ")));
}

}  // namespace moe4
