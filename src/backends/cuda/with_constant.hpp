#pragma once

#include <type_traits>

#include "portable.hpp"

namespace moe4::cuda {

/// Calls body(value) with a value from kLeast to kMost as a compile-time constant. A value outside
/// that range counts as the nearer end.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <int kLeast, int kMost, class Body>
MOE4_HOST_DEVICE void with_constant(int value, Body&& body) {
  constexpr int kMiddle = (kLeast + kMost) / 2;
  if constexpr (kLeast == kMost) {
    body(std::integral_constant<int, kLeast>{});
  } else if (value <= kMiddle) {
    with_constant<kLeast, kMiddle>(value, body);
  } else {
    with_constant<kMiddle + 1, kMost>(value, body);
  }
}

}  // namespace moe4::cuda
