// The only file that is compiled again when the build's facts change.
#include "moe4/support.hpp"

namespace moe4 {

BuildInfo build_info() {
  return {MOE4_VERSION, MOE4_KERNEL_VERSION, MOE4_CUDA_VERSION, MOE4_CUDA_TARGETS};
}

}  // namespace moe4
