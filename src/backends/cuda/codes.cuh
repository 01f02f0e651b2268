// The packed form of codes and scales, and its decoding into tensor-core operands.
//
// With its sign at bit 15 and its other three bits at 8..6, a code reads as a BF16 of 2^-126 times
// its value, subnormal included. One multiplication by a large scale finishes it, exactly.
#pragma once

#include <cuda_bf16.h>

#include "backends/cuda/layout.hpp"

namespace moe4::cuda {

/// One tensor-core step's weights for one lane: rows g, g + 8, g, g + 8.
struct Fragment {
  uint32_t words[4];
};

template <int kSteps>
struct Fragments {
  Fragment steps[kSteps];
};

inline constexpr uint32_t kCodePairMask = 0x81C081C0;

/// In the scattered order, six rotations of two words leave these bits of the first word unread,
/// and a set of the second's that is disjoint from them. Together they hold two more pairs.
inline constexpr uint32_t kLeftoverMask = 0x06030603;

__device__ __forceinline__ int scattered_rotation(int pair) {
  constexpr int kRotations[] = {0, 4, 10, 2, 6, 12, 8, 14};
  return kRotations[pair];
}

__device__ __forceinline__ uint32_t rotate_left(uint32_t word, int bits) {
  return __funnelshift_l(word, word, bits);
}

/// (a & mask) | (b & ~mask), which the compiler would otherwise spread over later masks.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(a), "r"(b), "r"(mask));
  return result;
}

/// Pair i of 8 is columns 2(i / 2) and 2(i / 2) + 1 of row g + 8(i % 2), as unscaled BF16s.
template <CodeOrder kOrder>
__device__ __forceinline__ uint32_t code_pair(uint32_t x, uint32_t y, int i) {
  if constexpr (kOrder == CodeOrder::scattered) {
    const int bits = scattered_rotation(i);
    const uint32_t word = i < 3 ? x : i < 6 ? y : select_bits(kLeftoverMask, x, y);
    // A plain shift, where the mask hides the difference, can use the idle multiplier.
    return (bits <= 6 ? word << bits : rotate_left(word, bits)) & kCodePairMask;
  } else {
    // Nibbles j and j + 4 hold pair j's magnitudes, and the next nibbles' top bits its signs.
    const uint32_t word = i % 2 == 0 ? x : y;
    const uint32_t near = select_bits(i < 4 ? 0x00770077 : 0x77007700, word, rotate_left(word, 2));
    return (i < 4 ? near << (6 - i / 2 * 4) : rotate_left(near, 38 - i / 2 * 4)) & kCodePairMask;
  }
}

/// The inverse of code_pair: packs 8 codes of each of two rows, given as checkpoints store them.
template <CodeOrder kOrder>
__device__ __forceinline__ uint2 pack_codes(uint32_t first_row, uint32_t second_row) {
  uint2 packed{0, 0};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t codes = (i % 2 == 0 ? first_row : second_row) >> (i / 2 * 8);
    const uint32_t spread = (codes & 0xF) | (codes & 0xF0) << 12;
    const uint32_t pair = (spread & 0x00070007) << 6 | (spread & 0x00080008) << 12;
    if constexpr (kOrder == CodeOrder::scattered) {
      const uint32_t bits = rotate_left(pair, 32 - scattered_rotation(i));
      const uint32_t in_x = i < 3 ? ~0U : i < 6 ? 0 : kLeftoverMask;
      packed.x |= bits & in_x;
      packed.y |= bits & ~in_x;
    } else {
      const uint32_t bits = (spread & 0x00070007) | (spread & 0x00080008) << 4;
      (i % 2 == 0 ? packed.x : packed.y) |= rotate_left(bits, i / 2 * 4);
    }
  }
  return packed;
}

/// Decodes half of a lane's chunk, the words x and y, into two BF16 steps.
template <CodeOrder kOrder>
__device__ __forceinline__ Fragments<2> decode_to_bf16(uint32_t x, uint32_t y, uint32_t scales) {
  const auto both = bits_as<__nv_bfloat162>(scales);
  Fragments<2> result;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const __nv_bfloat162 scale = i % 2 == 0 ? __low2bfloat162(both) : __high2bfloat162(both);
    result.steps[i / 4].words[i % 4] =
        bits_as<uint32_t>(__hmul2(bits_as<__nv_bfloat162>(code_pair<kOrder>(x, y, i)), scale));
  }
  return result;
}

/// FP8 weights are this many times the BF16 ones, which puts a row's largest near E4M3's.
inline constexpr float kFp8WeightGain = 16;

/// A code's magnitude times a packed scale, before it is rounded to E4M3.
__device__ inline float fp8_weight(const ScaleCodec& codec, uint32_t scale_byte, uint32_t code) {
  return decode_e2m1(code & 7) *
         (decode_bf16(codec.decode(scale_byte)) * 0x1p-126F * kFp8WeightGain);
}

/// What rounding to E4M3 loses. A weight has at most six bits, so this is itself an E4M3.
__device__ inline float fp8_remainder(float weight) {
  return weight - decode_e4m3(encode_e4m3(weight));
}

/// The E4M3 bytes of the eight magnitudes at one scale. Term 0 is the weight, and 1 its remainder.
__device__ inline uint2 fp8_table(const ScaleCodec& codec, uint32_t scale_byte, int term) {
  uint64_t table = 0;
  for (int code = 0; code < 8; ++code) {
    const float weight = fp8_weight(codec, scale_byte, code);
    table |= uint64_t{encode_e4m3(term == 0 ? weight : fp8_remainder(weight))} << (8 * code);
  }
  return bits_as<uint2>(table);
}

/// Unlike __byte_perm, does not spend an instruction on masking the selector.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

/// Decodes the words x and y, in the nibble order, into one FP8 step.
__device__ __forceinline__ Fragment decode_to_fp8(uint32_t x, uint32_t y, uint2 x_table,
                                                  uint2 y_table) {
  Fragment result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t word = i % 2 == 0 ? x : y;
    const uint2 table = i % 2 == 0 ? x_table : y_table;
    const uint32_t magnitudes = permute_bytes(table.x, table.y, (word & 0x77777777) >> i / 2 * 16);
    const uint32_t signs = permute_bytes(word, word << 4, i < 2 ? 0x6150 : 0x4372);
    result.words[i] = magnitudes ^ (signs & 0x80808080);
  }
  return result;
}

/// What turns the sums of a lane's two rows into results.
struct RowFactors {
  float scale[2];
  float bias[2];

  RowFactors() = default;

  __device__ __forceinline__ RowFactors(const std::byte* expert, const MatrixLayout& matrix,
                                        int strip, int lane) {
    const auto load = [&](int64_t offset, int half) {
      const int row = strip * kStripRows + half * 8 + lane / 4;
      return __ldg(reinterpret_cast<const float*>(expert + offset) + row);
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scale[half] = load(matrix.row_scales, half);
      bias[half] = matrix.biases != 0 ? load(matrix.biases, half) : 0;
    }
  }

  __device__ __forceinline__ RowFactors without_bias() const {
    RowFactors result = *this;
    result.bias[0] = result.bias[1] = 0;
    return result;
  }

  __device__ __forceinline__ float apply(int half, float sum) const {
    return fmaf(sum, scale[half], bias[half]);
  }
};

}  // namespace moe4::cuda
