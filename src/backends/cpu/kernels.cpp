// Highway compiles this file once for each instruction set, each in a namespace of its own. The
// files under simd/ are its parts, so they have no includes or guards.
#include "backends/cpu/kernels.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <utility>

#include "layer/activation.hpp"

#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3_ZEN4 | HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
// Each pass needs these, after the one above.
#include <hwy/cache_control.h>
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#define MOE4_UNROLL _Pragma("GCC unroll 32")
#define MOE4_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace moe4::cpu::HWY_NAMESPACE {
namespace {

// clang-format off: each part uses those before it.
#include "backends/cpu/simd/vectors.hpp"
#include "backends/cpu/simd/decode.hpp"
#include "backends/cpu/simd/multiply.hpp"
#include "backends/cpu/simd/stages.hpp"
#include "backends/cpu/simd/logits.hpp"
// clang-format on

template <class Multiplier>
constexpr Kernels kernels_of(std::string_view name) {
  using Arithmetic = typename Multiplier::Arithmetic;
  return {name,
          Arithmetic::kWordColumns,
          gather<Arithmetic>,
          gate_up<Multiplier>,
          down<Multiplier>,
          combine,
          clear,
          logits};
}

#if HWY_TARGET == HWY_AVX3_ZEN4
#include "backends/cpu/simd/amx.hpp"
constexpr Kernels kAmxKernels = kernels_of<AmxMultiplier>("amx");
constexpr Kernels kKernels = kernels_of<VectorMultiplier<Bf16Arithmetic>>("avx512_bf16");
#elif HWY_TARGET == HWY_AVX2
// clang-format off
#include "backends/cpu/simd/fixed_point.hpp"
#include "backends/cpu/simd/multiply_integers.hpp"
// clang-format on
constexpr Kernels kIntegerKernels = [] {
  Kernels kernels = kernels_of<IntegerMultiplier>("avx2");
  kernels.gather = gather_fixed_point;
  kernels.encode_hidden = encode_hidden;
  return kernels;
}();
constexpr Kernels kKernels = kernels_of<VectorMultiplier<Fp32Arithmetic>>("avx2_fp32");
#else
constexpr Kernels kKernels =
    kernels_of<VectorMultiplier<Fp32Arithmetic>>(HWY_TARGET == HWY_AVX3 ? "avx512"
                                                 : HWY_TARGET_IS_NEON   ? "neon"
                                                                        : "baseline");
#endif

}  // namespace
}  // namespace moe4::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moe4::cpu {
namespace {

std::vector<Kernels> detect_kernels() {
  std::vector<Kernels> found;
#if HWY_ARCH_X86_64
#define MOE4_HAS(feature) (__builtin_cpu_supports(feature) != 0)
  const bool avx2 = MOE4_HAS("avx2") && MOE4_HAS("fma") && MOE4_HAS("bmi2");
  const bool avx512 = avx2 && MOE4_HAS("avx512vl") && MOE4_HAS("avx512dq") && MOE4_HAS("avx512bw");
  if (avx512 && MOE4_HAS("avx512bf16") && MOE4_HAS("avx512vbmi2") && MOE4_HAS("gfni")) {
    // Linux grants the use of tiles on request, where the CPU has them.
    constexpr int kRequestPermission = 0x1023;
    constexpr int kTileData = 18;
    if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
      found.push_back(N_AVX3_ZEN4::kAmxKernels);
    }
    found.push_back(N_AVX3_ZEN4::kKernels);
  }
  if (avx512) found.push_back(N_AVX3::kKernels);
#if HWY_TARGETS & HWY_AVX2  // Not in a build whose baseline is higher.
  if (avx2) found.insert(found.end(), {N_AVX2::kIntegerKernels, N_AVX2::kKernels});
#endif
#endif
  if (found.empty()) found.push_back(HWY_STATIC_DISPATCH(kKernels));
  return found;
}

}  // namespace

std::span<const Kernels> supported_kernels() {
  static const std::vector<Kernels> kernels = detect_kernels();
  return kernels;
}

}  // namespace moe4::cpu
#endif
