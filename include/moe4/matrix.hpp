#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "moe4/device.hpp"

namespace moe4 {

enum class DType { u8, i32, i64, f16, bf16, f32, f64 };

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::u8:
      return 1;
    case DType::f16:
    case DType::bf16:
      return 2;
    case DType::i32:
    case DType::f32:
      return 4;
    default:
      return 8;
  }
}

/// NumPy's name for the type, such as "bfloat16".
std::string_view to_string(DType dtype);

/// A non-owning 2-D view. Strides count elements. A vector is one row.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  /// A view of contiguous row-major data. moe4 writes only through arguments named as outputs.
  static Matrix dense(const void* data, DType dtype, int64_t rows, int64_t columns,
                      Device device = {}) {
    return {const_cast<void*>(data), dtype, device, rows, columns, columns, 1};
  }

  /// False for a default-constructed view, which stands for an argument left out.
  [[nodiscard]] constexpr bool present() const { return columns != 0; }

  [[nodiscard]] constexpr std::byte* at(int64_t row, int64_t column) const {
    return static_cast<std::byte*>(data) +
           (row * row_stride + column * column_stride) * size_of(dtype);
  }

  /// `count` rows, from `first`, taking every `step`th.
  [[nodiscard]] constexpr Matrix slice_rows(int64_t first, int64_t count, int64_t step = 1) const {
    if (!present()) return *this;
    return {at(first, 0), dtype, device, count, columns, row_stride * step, column_stride};
  }

  [[nodiscard]] constexpr Matrix slice_columns(int64_t first, int64_t count,
                                               int64_t step = 1) const {
    return transposed().slice_rows(first, count, step).transposed();
  }

  [[nodiscard]] constexpr Matrix transposed() const {
    return {data, dtype, device, columns, rows, column_stride, row_stride};
  }
};

}  // namespace moe4
