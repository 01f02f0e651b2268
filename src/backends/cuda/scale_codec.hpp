#pragma once

#include "format/numbers.hpp"

namespace moe4::cuda {

/// A packed scale is a byte of a BF16's bits: the exponent for MXFP4, and for NVFP4 the exponent's
/// low five bits and three of the mantissa. Each row's scales are shifted so that the largest has
/// BF16's top exponent, and its row scale undoes that.
class ScaleCodec {
 public:
  static constexpr int kTopExponent = 254;

  /// A decoded weight is its code, times its scale's mantissa, times 2^(this - octaves).
  static constexpr int kDecodedExponent = kTopExponent - 127 - 126;

  explicit ScaleCodec(Format format = Format::mxfp4)
      : step_(format == Format::mxfp4 ? 1 << 7 : 1 << 4),
        base_(format == Format::mxfp4 ? 0 : 0x70007000) {}

#ifdef __CUDACC__
  /// Two packed bytes as two BF16s.
  __device__ __forceinline__ uint32_t decode(uint32_t bytes) const {
    return __byte_perm(bytes, 0, 0x4140) * step_ + base_;
  }

  /// The byte for a scale of `mantissa` (in [1, 2)) that is `octaves` below its row's largest.
  __device__ uint32_t encode(float mantissa, int octaves) const {
    const int bits = (kTopExponent - max(octaves, 0)) * 128 + (encode_bf16(mantissa) & 0x7F);
    return max(bits - static_cast<int>(base_ & 0xFFFF), 0) / step_;
  }
#endif

 private:
  uint32_t step_;
  uint32_t base_;
};

}  // namespace moe4::cuda
