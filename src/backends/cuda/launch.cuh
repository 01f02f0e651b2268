// Launching kernels so that each starts while its predecessor ends.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>

#include "backends/cuda/runtime.hpp"
#include "moe4/device.hpp"

namespace moe4::cuda {

/// Returns once the stream's earlier kernels have finished and their writes are visible. Every
/// kernel calls this before it reads what they may write, or writes anything.
__device__ __forceinline__ void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel start. Called only after wait_for_predecessor, so that the next kernel may
/// at once read whatever was written before this one.
__device__ __forceinline__ void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Grid {
  dim3 blocks;
  int threads = 0;
  size_t shared_bytes = 0;
  bool cooperative = false;
  unsigned cluster = 1;  ///< Not with `cooperative`.
};

/// Prepares a kernel for the current device, and says whether it may overlap its predecessor.
inline bool configure_kernel(const void* kernel, const DeviceInfo& device) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  int limit = 0;
  check(
      cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device.device.index),
      "describe the device");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limit - static_cast<int>(attributes.sharedSizeBytes)),
        "configure a kernel");
  // Kernels that split an SM's memory differently cannot share it, so could not overlap.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "configure a kernel");
  // Code compiled for an older GPU does not wait for its predecessor, even on a newer one.
  return attributes.ptxVersion >= 90;
}

template <auto kKernel, class Parameters>
void launch(const Grid& grid, const Parameters& parameters, const DeviceInfo& device,
            Stream stream) {
  enum Mode : char { unknown, serial, overlapped };
  static std::array<std::atomic<Mode>, 128> modes;
  std::atomic<Mode>& mode = modes.at(device.device.index);
  if (mode == unknown) {
    mode = configure_kernel(reinterpret_cast<const void*>(kKernel), device) ? overlapped : serial;
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = mode == overlapped ? 1 : 0;
  if (grid.cooperative) {
    attributes[1].id = cudaLaunchAttributeCooperative;
    attributes[1].val.cooperative = 1;
  } else {
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config{
      grid.blocks,       dim3(grid.threads),
      grid.shared_bytes, static_cast<cudaStream_t>(stream),
      attributes.data(), grid.cooperative || grid.cluster > 1 ? 2U : 1U};
  check(cudaLaunchKernelEx(&config, kKernel, parameters), "launch a kernel");
}

}  // namespace moe4::cuda
