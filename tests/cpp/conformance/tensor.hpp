// Test data: plain numbers on the host, and their copies on a device in any type and layout.
#pragma once

#include <cstdint>
#include <vector>

#include "moe4/matrix.hpp"

namespace moe4::conformance {

struct Table {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<double> values;

  Table() = default;
  Table(int64_t rows, int64_t columns, double value = 0)
      : rows(rows), columns(columns), values(rows * columns, value) {}
  Table(int64_t rows, int64_t columns, std::vector<double> values)
      : rows(rows), columns(columns), values(std::move(values)) {}

  /// Normally distributed.
  static Table random(int64_t rows, int64_t columns, uint64_t seed, double deviation = 1);

  double& operator()(int64_t row, int64_t column) { return values[row * columns + column]; }
  double operator()(int64_t row, int64_t column) const { return values[row * columns + column]; }

  void fill_row(int64_t row, double value);
  void set_rows(int64_t first, const Table& source);
  [[nodiscard]] Table slice(int64_t first, int64_t count) const;
  [[nodiscard]] Table transposed() const;
  [[nodiscard]] Table rounded_to(DType dtype) const;
  [[nodiscard]] bool same_bits(const Table& other) const;
};

enum class Layout {
  dense,
  padded,      ///< Rows are apart, and still aligned for vector loads.
  misaligned,  ///< Dense, but one element past an aligned address.
  ragged,      ///< An odd row stride, and every other column.
  transposed,
  reversed,  ///< Negative strides.
};

/// An input is allocated exactly, so that a memory checker sees any read past its end. An output
/// has canaries on both sides and in its gaps.
class Tensor {
 public:
  /// An absent argument if the table has no columns.
  static Tensor input(const Table& table, DType dtype, Device device, Layout layout = {});
  static Tensor output(int64_t rows, int64_t columns, DType dtype, Device device,
                       Layout layout = {});

  [[nodiscard]] const Matrix& view() const { return view_; }

  /// Fails the test if a canary changed. Elements that nothing wrote are NaN, or -1.
  [[nodiscard]] Table read() const;

 private:
  Tensor(int64_t rows, int64_t columns, DType dtype, Device device, Layout layout, size_t guard);
  [[nodiscard]] Matrix view_in(std::vector<std::byte>& bytes) const;
  void upload(const std::vector<std::byte>& bytes) const;

  Matrix view_;
  size_t offset_ = 0;
  size_t size_ = 0;
  Memory memory_;
};

}  // namespace moe4::conformance
