// Dynamic quantisation of activations to E4M3, with one scale for each token.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/warp.cuh"

namespace moe4::cuda {

/// The largest magnitude among BF16 pairs. Compared as integers, a NaN beats everything.
class PeakFinder {
 public:
  __device__ __forceinline__ void add(uint32_t pair) {
    peaks_ = __vmaxu2(peaks_, pair & 0x7FFF7FFF);
  }
  __device__ __forceinline__ uint32_t bits() const { return max(peaks_ & 0xFFFF, peaks_ >> 16); }

 private:
  uint32_t peaks_ = 0;
};

class Fp8Quantizer {
 public:
  /// `peak` is the bits of the token's largest BF16 magnitude.
  __device__ explicit Fp8Quantizer(uint32_t peak)
      : scale_(decode_bf16(max(peak, kSmallestPeak)) / kE4M3Max), inverse_(1 / scale_) {}

  /// What multiplies the sums of these values and FP8 weights.
  __device__ float product_scale() const { return scale_ / kFp8WeightGain; }

  /// Eight columns, as the bytes of the even ones and those of the odd ones.
  __device__ __forceinline__ uint2 quantize(uint32_t a, uint32_t b, uint32_t c, uint32_t d) const {
    const float2 v[] = {unpack_bf16(a), unpack_bf16(b), unpack_bf16(c), unpack_bf16(d)};
    return {bytes(v[0].x, v[1].x) | bytes(v[2].x, v[3].x) << 16,
            bytes(v[0].y, v[1].y) | bytes(v[2].y, v[3].y) << 16};
  }

 private:
  static constexpr uint32_t kSmallestPeak = 27 << 7;  // 2^-100 keeps the inverse finite.

  __device__ __forceinline__ uint32_t bytes(float low, float high) const {
    return __nv_cvt_float2_to_fp8x2({low * inverse_, high * inverse_}, __NV_SATFINITE, __NV_E4M3);
  }

  float scale_;
  float inverse_;
};

}  // namespace moe4::cuda
