#include "device/targets.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <ranges>
#include <vector>

namespace moe4 {
namespace {

/// One image in the binary.
struct Code {
  int capability = 0;
  std::string_view suffix;  ///< "a" for this GPU alone, "f" for its family, or empty.
  bool ptx = false;

  [[nodiscard]] bool runs_on(int device) const {
    if (suffix == "a") return device == capability;
    const bool crosses_families = ptx && suffix.empty();
    return device >= capability && (crosses_families || device / 10 == capability / 10);
  }
};

std::vector<Code> parse_targets(std::string_view targets) {
  std::vector<Code> images;
  for (const auto item : std::views::split(targets, ',')) {
    int capability = 0;
    const std::string_view rest(std::from_chars(item.begin(), item.end(), capability).ptr,
                                item.end());
    const std::string_view suffix = rest.substr(0, rest.find('-'));
    if (!rest.ends_with("-virtual")) images.push_back({capability, suffix, false});
    if (!rest.ends_with("-real")) images.push_back({capability, suffix, true});
  }
  return images;
}

}  // namespace

int code_capability(std::string_view compiled_targets, const DeviceInfo& device) {
  std::pair best(false, 0);  // The driver prefers any machine code to PTX, and then the newest.
  for (const Code& code : parse_targets(compiled_targets)) {
    if (code.runs_on(device.capability)) best = std::max(best, {!code.ptx, code.capability});
  }
  return best.second;
}

std::optional<std::string> code_refusal(std::string_view compiled_targets,
                                        const DeviceInfo& device) {
  if (device.device.kind != DeviceKind::cuda) return "runs only on a CUDA device";
  if (code_capability(compiled_targets, device) != 0) return std::nullopt;
  if (compiled_targets.empty()) return "was left out of this build (see MOE4_CUDA_ARCHITECTURES)";
  std::vector<std::string> names;
  for (const Code& code : parse_targets(compiled_targets)) {
    names.push_back(
        fmt::format("{}_{}{}", code.ptx ? "compute" : "sm", code.capability, code.suffix));
  }
  return fmt::format("has no code for SM {}.{} in this build, only for {}", device.capability / 10,
                     device.capability % 10, fmt::join(names, ", "));
}

}  // namespace moe4
