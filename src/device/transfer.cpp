#include "device/transfer.hpp"

#include <algorithm>
#include <cstring>

namespace moe4 {

Extent extent_of(const Matrix& matrix) {
  if (matrix.rows == 0 || matrix.columns == 0) return {};
  const auto last = [](int64_t count, bool far_end) { return far_end ? count - 1 : 0; };
  return {matrix.at(last(matrix.rows, matrix.row_stride < 0),
                    last(matrix.columns, matrix.column_stride < 0)),
          matrix.at(last(matrix.rows, matrix.row_stride > 0),
                    last(matrix.columns, matrix.column_stride > 0)) +
              size_of(matrix.dtype)};
}

void copy_dense(void* to, const Matrix& from) {
  const int64_t size = size_of(from.dtype);
  const int64_t row_bytes = from.columns * size;
  auto* dense = static_cast<std::byte*>(to);
  if (from.column_stride == 1) {
    for (int64_t row = 0; row < from.rows; ++row)
      std::memcpy(dense + row * row_bytes, from.at(row, 0), row_bytes);
    return;
  }
  // A few columns at a time, so that a transposed source's cache lines serve the next rows too.
  constexpr int64_t kColumnsAtOnce = 16;
  const int64_t step = from.column_stride * size;
  for (int64_t first = 0; first < from.columns; first += kColumnsAtOnce) {
    const int64_t count = std::min(kColumnsAtOnce, from.columns - first);
    for (int64_t row = 0; row < from.rows; ++row) {
      const std::byte* source = from.at(row, first);
      std::byte* target = dense + row * row_bytes + first * size;
      for (int64_t byte = 0; byte < size; ++byte) {
        for (int64_t i = 0; i < count; ++i) target[i * size + byte] = source[i * step + byte];
      }
    }
  }
}

Matrix on_host(const Matrix& matrix, std::vector<Memory>& keep, Stream stream) {
  if (!matrix.present() || matrix.device.kind == DeviceKind::cpu) return matrix;
  const Extent extent = extent_of(matrix);
  const size_t bytes = extent.end - extent.begin;
  std::byte* copied = keep.emplace_back(allocate(bytes, {})).get();
  copy(copied, {}, extent.begin, matrix.device, bytes, stream);
  Matrix result = matrix;
  result.data = copied + (matrix.at(0, 0) - extent.begin);
  result.device = {};
  return result;
}

}  // namespace moe4
