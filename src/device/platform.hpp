#pragma once

#include "moe4/device.hpp"

namespace moe4 {

/// What differs between the CPU and CUDA outside the kernels.
class Platform {
 public:
  virtual ~Platform() = default;

  [[nodiscard]] virtual int current_device() const = 0;
  [[nodiscard]] virtual DeviceInfo describe(int device) const = 0;
  [[nodiscard]] virtual Memory allocate(size_t bytes, int device) const = 0;

  /// Memory for work on `stream` only. Neither taking nor releasing it waits for the device.
  [[nodiscard]] virtual Memory borrow(size_t bytes, int device, Stream stream) const = 0;

  /// Copies between this device and the host, or within the device, and waits.
  virtual void copy(void* to, const void* from, size_t bytes, int device, Stream stream) const = 0;
};

const Platform& platform(DeviceKind kind);

/// Defined where the build has CUDA.
const Platform& cuda_platform();

}  // namespace moe4
