#include "backends/backend.hpp"
#include "backends/cpu/cpu.hpp"
#include "backends/cuda/cuda_backend.hpp"
#include "backends/reference/reference.hpp"

namespace moe4 {

std::span<const Backend* const> all_backends() {
  static const std::vector<const Backend*> backends{
#ifdef MOE4_WITH_CUDA
      &cuda::blackwell_backend(), &cuda::sm90_backend(), &cuda::sm80_backend(),
#endif
      &cpu_backend(), &reference_backend()};
  return backends;
}

}  // namespace moe4
