#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moe4/engine.hpp"

namespace moe4 {

struct BuildInfo {
  std::string_view version;
  std::string_view kernel_version;  ///< A digest of the backends' sources.
  std::string_view cuda_version;    ///< Of the compiler; empty in a build without CUDA.
  std::string_view cuda_targets;    ///< Such as "80-real,90a-real,90-virtual".
};

BuildInfo build_info();

/// Describes a GPU that need not be here, from a name such as "sm_120". Only its capability and
/// shared memory are true of every such GPU; its `memory` is 0, and the other figures are typical.
DeviceInfo assume_device(std::string_view name);

struct BackendSupport {
  std::string name;
  std::optional<std::string> refusal;  ///< Why it cannot run the layer; nothing if it can.
};

struct Support {
  std::vector<BackendSupport> backends;  ///< All that this build has, the preferred first.
  std::optional<std::string> backend;    ///< What an Engine with these arguments would use.
};

/// Takes Engine's arguments, and answers from the code in this binary. It touches no device.
Support query_support(const LayerSpec& spec, int local_experts, const DeviceInfo& device,
                      const EngineOptions& options = {});

}  // namespace moe4
