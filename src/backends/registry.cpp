#include <fmt/ranges.h>

#include <algorithm>

#include "backends/backend.hpp"
#include "backends/cpu/cpu.hpp"
#include "backends/cuda/cuda_backend.hpp"
#include "backends/reference/reference.hpp"
#include "fail.hpp"

namespace moe4 {

std::span<const Backend* const> all_backends() {
  static const std::vector<const Backend*> backends{
#ifdef MOE4_WITH_CUDA
      &cuda::sm90_backend(), &cuda::sm80_backend(),
#endif
      &cpu_backend(), &reference_backend()};
  return backends;
}

const Backend& select_backend(const Problem& problem, std::string_view name) {
  std::vector<std::string_view> known;
  std::vector<std::string_view> able;
  std::vector<std::string> reasons;
  for (const Backend* backend : all_backends()) {
    const auto refusal = backend->refusal(problem);
    const bool wanted = name.empty() || name == backend->name();
    if (wanted && !refusal) return *backend;
    known.push_back(backend->name());
    if (!refusal) able.push_back(backend->name());
    if (wanted) reasons.push_back(fmt::format("{} {}", backend->name(), *refusal));
  }
  require(!reasons.empty(), "backend is '{}', but must be one of: {}", name,
          fmt::join(known, ", "));
  fail(ErrorKind::unsupported, "cannot run this layer on {}: {}. Backends that can: {}",
       problem.device.name, fmt::join(reasons, "; "),
       able.empty() ? "none" : fmt::to_string(fmt::join(able, ", ")));
}

}  // namespace moe4
