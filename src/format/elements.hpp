// Reading and writing single elements of a Matrix, whatever its type.
#pragma once

#include "format/numbers.hpp"
#include "moe4/weights.hpp"

namespace moe4 {

template <class T>
MOE4_HOST_DEVICE T read_element(const Matrix& matrix, int64_t row, int64_t column) {
  const int64_t index = row * matrix.row_stride + column * matrix.column_stride;
#ifdef __CUDA_ARCH__
  return static_cast<const T*>(matrix.data)[index];
#else
  T value;  // Tensors in a mapped file need not be aligned.
  memcpy(&value, static_cast<const std::byte*>(matrix.data) + index * int64_t{sizeof(T)},
         sizeof(T));
  return value;
#endif
}

MOE4_HOST_DEVICE float load_float(const Matrix& matrix, int64_t row, int64_t column) {
  if (matrix.dtype == DType::f32) return read_element<float>(matrix, row, column);
  if (matrix.dtype == DType::f64) {
    return static_cast<float>(read_element<double>(matrix, row, column));
  }
  const auto bits = read_element<uint16_t>(matrix, row, column);
  return matrix.dtype == DType::bf16 ? decode_bf16(bits) : decode_f16(bits);
}

MOE4_HOST_DEVICE int64_t load_integer(const Matrix& matrix, int64_t row, int64_t column) {
  return matrix.dtype == DType::i32 ? read_element<int32_t>(matrix, row, column)
                                    : read_element<int64_t>(matrix, row, column);
}

/// For FP32, BF16 and FP16 matrices.
MOE4_HOST_DEVICE void store_float(const Matrix& matrix, int64_t row, int64_t column, float value) {
  const int64_t index = row * matrix.row_stride + column * matrix.column_stride;
  if (matrix.dtype == DType::f32) {
    static_cast<float*>(matrix.data)[index] = value;
  } else {
    static_cast<uint16_t*>(matrix.data)[index] =
        matrix.dtype == DType::bf16 ? encode_bf16(value) : encode_f16(value);
  }
}

MOE4_HOST_DEVICE uint32_t load_code(const Fp4Matrix& matrix, int64_t row, int64_t column) {
  return read_element<uint8_t>(matrix.codes, row, column / 2) >> (column % 2 * 4) & 0xF;
}

}  // namespace moe4
