// Reading the caller's tokens, whatever their type, strides and alignment.
#pragma once

#include <cuda_fp16.h>

#include "backends/cuda/warp.cuh"

namespace moe4::cuda {

/// One lane's 16 columns of a token, as pairs of 16-bit values.
struct alignas(16) LaneColumns {
  uint32_t pairs[kLaneColumns / 2];
};

__device__ __forceinline__ LaneColumns load_units(const uint16_t* aligned) {
  const uint4 low = reinterpret_cast<const uint4*>(aligned)[0];
  const uint4 high = reinterpret_cast<const uint4*>(aligned)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

/// Whether a 16-bit matrix can be read and written 16 bytes at a time.
inline bool has_whole_units(const Matrix& matrix) {
  return matrix.column_stride == 1 && matrix.row_stride % 8 == 0 && matrix.columns % 16 == 0 &&
         reinterpret_cast<uintptr_t>(matrix.data) % kUnitBytes == 0;
}

class TokenReader {
 public:
  TokenReader() = default;

  explicit TokenReader(const Matrix& matrix)
      : data_(static_cast<const uint16_t*>(matrix.data)),
        row_stride_(matrix.row_stride),
        column_stride_(matrix.column_stride),
        columns_(static_cast<int>(matrix.columns)),
        fp16_(matrix.dtype == DType::f16),
        whole_units_(has_whole_units(matrix)) {}

  /// BF16 that needs none of the slow paths.
  __host__ __device__ bool plain() const { return whole_units_ && !fp16_; }
  __device__ bool fp16() const { return fp16_; }
  __device__ int columns() const { return columns_; }
  __device__ const uint16_t* row(int token) const { return data_ + token * row_stride_; }

  /// The bits as stored, and zeros past the row's end.
  template <bool kPlain = false>
  __device__ __forceinline__ LaneColumns load(const uint16_t* row, int column) const {
    LaneColumns result{};
    if (column >= columns_) return result;
    if (kPlain || whole_units_) return load_units(row + column);
    const uint16_t* element = row + column * column_stride_;
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i, element += column_stride_) {
      if (column + i < columns_) result.pairs[i / 2] |= uint32_t{*element} << (i % 2 * 16);
    }
    return result;
  }

  __device__ __forceinline__ float2 to_floats(uint32_t pair) const {
    return fp16_ ? __half22float2(bits_as<__half2>(pair)) : unpack_bf16(pair);
  }

  template <bool kPlain = false>
  __device__ __forceinline__ LaneColumns to_bf16(LaneColumns stored) const {
    if (!kPlain && fp16_) {
#pragma unroll
      for (uint32_t& pair : stored.pairs) {
        const float2 values = to_floats(pair);
        pair = pack_bf16(values.x, values.y);
      }
    }
    return stored;
  }

 private:
  const uint16_t* data_ = nullptr;
  int64_t row_stride_ = 0;
  int64_t column_stride_ = 0;
  int columns_ = 0;
  bool fp16_ = false;
  bool whole_units_ = false;
};

}  // namespace moe4::cuda
