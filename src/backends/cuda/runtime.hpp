// Host-side helpers over the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

namespace moe4::cuda {

/// Throws an Error that names `action` unless `status` is success.
void check(cudaError_t status, const char* action);

/// Makes a device current, and restores the caller's afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_ = 0;
  bool switched_ = false;
  bool had_context_ = false;
};

}  // namespace moe4::cuda
