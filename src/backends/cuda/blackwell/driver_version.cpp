#include <cuda.h>
#include <cuda_runtime_api.h>

/// CUTLASS 4.3.5 calls this one function of the driver directly. Linking the driver would stop moe4
/// from loading without one, so the runtime answers. The library does not export it.
CUresult cuDriverGetVersion(int* driverVersion) {  // NOLINT(readability-identifier-naming)
  return cudaDriverGetVersion(driverVersion) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}
