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
  const int64_t run = from.column_stride == 1 ? from.columns : 1;
  const int64_t run_bytes = run * size_of(from.dtype);
  auto* next = static_cast<std::byte*>(to);
  for (int64_t row = 0; row < from.rows; ++row) {
    for (int64_t column = 0; column < from.columns; column += run, next += run_bytes) {
      std::memcpy(next, from.at(row, column), run_bytes);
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
