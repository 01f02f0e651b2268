#pragma once

#include "moe4/device.hpp"

namespace moe4 {

/// Seconds since any fixed moment.
using Clock = std::function<double()>;

double steady_seconds();

/// Repeats recorded work, and gives the seconds that each repetition took.
using Replay = std::function<double(int times)>;

/// What differs between the CPU and CUDA outside the kernels.
class Platform {
 public:
  virtual ~Platform() = default;

  [[nodiscard]] virtual int device_count() const = 0;
  [[nodiscard]] virtual int current_device() const = 0;
  [[nodiscard]] virtual DeviceInfo describe(int device) const = 0;
  [[nodiscard]] virtual size_t free_memory(int device) const = 0;
  [[nodiscard]] virtual Memory allocate(size_t bytes, int device) const = 0;

  /// Memory for work on `stream` only. Neither taking nor releasing it waits for the device.
  [[nodiscard]] virtual Memory borrow(size_t bytes, int device, Stream stream) const = 0;

  /// Copies between this device and the host, or within the device, and waits.
  virtual void copy(void* to, const void* from, size_t bytes, int device, Stream stream) const = 0;

  virtual void fill(void* to, int byte, size_t bytes, int device, Stream stream) const = 0;

  /// Waits for `earlier`, and makes a stream. Releasing that waits for its work.
  [[nodiscard]] virtual std::shared_ptr<void> stream_after(int device, Stream earlier) const = 0;

  /// Records what `work` puts on `stream`: as a graph timed by the GPU, or as calls timed by
  /// `clock`.
  [[nodiscard]] virtual Replay record(const std::function<void()>& work, int device, Stream stream,
                                      const Clock& clock) const = 0;
};

const Platform& platform(DeviceKind kind);

/// Defined where the build has CUDA.
const Platform& cuda_platform();

/// The newest CUDA that the driver serves, such as "13.0"; empty without a driver or CUDA code.
std::string driver_version();

}  // namespace moe4
