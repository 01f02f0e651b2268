#pragma once

#include "backends/backend.hpp"
#include "tuning/accuracy.hpp"

namespace moe4::cuda::blackwell {

/// Runs a small layer with FP4 activations on the device, and waits for it. Throws unless the
/// result agrees with the reference backend's, and otherwise says how closely.
Errors self_check(const Backend& backend, Format format, DeviceInfo device, Stream stream);

}  // namespace moe4::cuda::blackwell
