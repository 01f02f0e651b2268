// What host and device code share.
#pragma once

#ifdef __CUDACC__
#define MOE4_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define MOE4_HOST_DEVICE inline
#endif

namespace moe4 {

template <class T, class U>
MOE4_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class U>
MOE4_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

}  // namespace moe4
