// CUDA's rules for which compiled code runs on which GPU. `compiled_targets` is a CMake
// CUDA_ARCHITECTURES list joined by commas, such as "80-real,90a-real,90-virtual".
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "moe4/device.hpp"

namespace moe4 {

/// The capability that the code which the driver would load was compiled for, or 0 if none runs.
/// It may be below the device's, and the kernels then lack the newer instructions.
int code_capability(std::string_view compiled_targets, const DeviceInfo& device);

/// Why none of the code runs on the device, worded to follow a backend's name; nothing if it does.
std::optional<std::string> code_refusal(std::string_view compiled_targets,
                                        const DeviceInfo& device);

}  // namespace moe4
