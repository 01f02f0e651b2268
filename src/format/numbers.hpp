// The scalar formats: E2M1, E8M0, E4M3, BF16 and FP16.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "moe4/spec.hpp"
#include "portable.hpp"

namespace moe4 {

/// std::bit_cast, which device code cannot call.
template <class To, class From>
MOE4_HOST_DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// The unsigned bits of a small binary floating-point type, subnormals included.
template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kMinExponent = 2 - (1 << (kExponentBits - 1));
  static constexpr uint32_t kOne = 1U << kMantissaBits;

  MOE4_HOST_DEVICE static float decode(uint32_t bits) {
    const int field = static_cast<int>(bits >> kMantissaBits);
    const uint32_t mantissa = (bits & (kOne - 1)) | (field != 0 ? kOne : 0);
    const int exponent = (field != 0 ? field - 1 : 0) + kMinExponent - kMantissaBits;
    return static_cast<float>(mantissa) * bits_as<float>((exponent + 127) << 23);
  }

  /// Rounds a finite magnitude to nearest, ties to even. The caller deals with overflow.
  MOE4_HOST_DEVICE static uint32_t encode(float magnitude) {
    const int actual = (bits_as<int32_t>(magnitude) >> 23) - 127;
    const int exponent = actual < kMinExponent ? kMinExponent : actual;
    const float steps = magnitude * bits_as<float>((kMantissaBits - exponent + 127) << 23);
    return (exponent - kMinExponent) * kOne + static_cast<uint32_t>(rintf(steps));
  }
};

inline constexpr float kE2M1Max = 6;
inline constexpr float kE4M3Max = 448;

MOE4_HOST_DEVICE float decode_e2m1(uint32_t code) {
  const float magnitude = Minifloat<2, 1>::decode(code & 7);
  return (code & 8) != 0 ? -magnitude : magnitude;
}

/// Saturates at 6.
MOE4_HOST_DEVICE uint8_t encode_e2m1(float value) {
  return Minifloat<2, 1>::encode(fminf(fabsf(value), kE2M1Max)) |
         bits_as<uint32_t>(value) >> 31 << 3;
}

MOE4_HOST_DEVICE float decode_e4m3(uint32_t bits) {
  const float magnitude = (bits & 0x7F) == 0x7F ? NAN : Minifloat<4, 3>::decode(bits & 0x7F);
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

/// Saturates at 448.
MOE4_HOST_DEVICE uint8_t encode_e4m3(float value) {
  if (value != value) return 0x7F;
  return Minifloat<4, 3>::encode(fminf(fabsf(value), kE4M3Max)) |
         bits_as<uint32_t>(value) >> 31 << 7;
}

MOE4_HOST_DEVICE float decode_e8m0(uint32_t bits) {
  if (bits == 0xFF) return NAN;
  return bits_as<float>(bits == 0 ? 1U << 22 : bits << 23);  // 2^-127 is subnormal in FP32.
}

MOE4_HOST_DEVICE float decode_scale(Format format, uint32_t bits) {
  return format == Format::mxfp4 ? decode_e8m0(bits) : decode_e4m3(bits);
}

MOE4_HOST_DEVICE constexpr bool is_nan_scale(Format format, uint8_t bits) {
  return (bits | (format == Format::mxfp4 ? 0 : 0x80)) == 0xFF;
}

MOE4_HOST_DEVICE float decode_bf16(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

MOE4_HOST_DEVICE uint16_t encode_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  if (value != value) return 0x7FC0;
  const auto bits = bits_as<uint32_t>(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

MOE4_HOST_DEVICE float decode_f16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t unsigned_bits = bits & 0x7FFFU;
  const float special = unsigned_bits == 0x7C00 ? INFINITY : NAN;
  const float magnitude =
      unsigned_bits >= 0x7C00 ? special : Minifloat<5, 10>::decode(unsigned_bits);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
#endif
}

MOE4_HOST_DEVICE uint16_t encode_f16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  if (value != value) return 0x7E00;
  // 65536 encodes as infinity.
  return Minifloat<5, 10>::encode(fminf(fabsf(value), 65536)) |
         bits_as<uint32_t>(value) >> 31 << 15;
#endif
}

}  // namespace moe4
