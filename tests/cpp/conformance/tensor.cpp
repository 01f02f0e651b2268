#include "tensor.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "format/elements.hpp"

namespace moe4::conformance {
namespace {

constexpr std::byte kCanary{0xFF};
constexpr size_t kGuardBytes = 1024;

void store(const Matrix& matrix, int64_t row, int64_t column, double value) {
  void* element = matrix.at(row, column);
  if (matrix.dtype == DType::i32) {
    *static_cast<int32_t*>(element) = static_cast<int32_t>(value);
  } else if (matrix.dtype == DType::i64) {
    *static_cast<int64_t*>(element) = static_cast<int64_t>(value);
  } else if (matrix.dtype == DType::f64) {
    *static_cast<double*>(element) = value;
  } else {
    store_float(matrix, row, column, static_cast<float>(value));
  }
}

double load(const Matrix& matrix, int64_t row, int64_t column) {
  const bool integer = matrix.dtype == DType::i32 || matrix.dtype == DType::i64;
  return integer ? static_cast<double>(load_integer(matrix, row, column))
                 : load_float(matrix, row, column);
}

}  // namespace

Table Table::random(int64_t rows, int64_t columns, uint64_t seed, double deviation) {
  std::mt19937_64 generator(seed);
  std::normal_distribution<double> normal(0, deviation);
  Table table(rows, columns);
  std::ranges::generate(table.values, [&] { return normal(generator); });
  return table;
}

void Table::fill_row(int64_t row, double value) { set_rows(row, Table(1, columns, value)); }

void Table::set_rows(int64_t first, const Table& source) {
  std::ranges::copy(source.values, values.begin() + first * columns);
}

Table Table::slice(int64_t first, int64_t count) const {
  const auto begin = values.begin() + first * columns;
  return {count, columns, std::vector(begin, begin + count * columns)};
}

Table Table::transposed() const {
  Table result(columns, rows);
  for (int64_t i = 0; i < rows * columns; ++i) result(i % columns, i / columns) = values[i];
  return result;
}

Table Table::rounded_to(DType dtype) const { return Tensor::input(*this, dtype, {}).read(); }

bool Table::same_bits(const Table& other) const {
  return std::ranges::equal(values, other.values, {}, bits_as<uint64_t, double>,
                            bits_as<uint64_t, double>);
}

Tensor::Tensor(int64_t rows, int64_t columns, DType dtype, Device device, Layout layout,
               size_t guard)
    : view_(Matrix::dense(nullptr, dtype, rows, columns, device)) {
  if (rows * columns == 0) return;
  if (layout == Layout::padded) view_.row_stride = round_up(columns, 64) + 64;
  if (layout == Layout::ragged) view_ = {nullptr, dtype, device, rows, columns, 2 * columns + 1, 2};
  if (layout == Layout::transposed) view_ = {nullptr, dtype, device, rows, columns, 1, rows};
  const int64_t last = (rows - 1) * view_.row_stride + (columns - 1) * view_.column_stride;
  offset_ = guard + (layout == Layout::misaligned ? size_of(dtype) : 0);
  size_ = offset_ + (last + 1) * size_of(dtype) + guard;
  if (layout == Layout::reversed) {
    offset_ += last * size_of(dtype);
    view_.row_stride = -columns;
    view_.column_stride = -1;
  }
  memory_ = allocate(size_, device);
  view_.data = memory_.get() + offset_;
}

Tensor Tensor::input(const Table& table, DType dtype, Device device, Layout layout) {
  Tensor tensor(table.rows, table.columns, dtype, device, layout, 0);
  std::vector<std::byte> bytes(tensor.size_, kCanary);
  const Matrix host = tensor.view_in(bytes);
  for (int64_t row = 0; row < table.rows; ++row) {
    for (int64_t i = 0; i < table.columns; ++i) store(host, row, i, table(row, i));
  }
  tensor.upload(bytes);
  return tensor;
}

Tensor Tensor::output(int64_t rows, int64_t columns, DType dtype, Device device, Layout layout) {
  Tensor tensor(rows, columns, dtype, device, layout, kGuardBytes);
  tensor.upload(std::vector(tensor.size_, kCanary));
  return tensor;
}

Table Tensor::read() const {
  std::vector<std::byte> bytes(size_);
  copy(bytes.data(), {}, memory_.get(), view_.device, size_);
  const Matrix host = view_in(bytes);
  Table table(host.rows, host.columns);
  for (int64_t row = 0; row < host.rows; ++row) {
    for (int64_t column = 0; column < host.columns; ++column) {
      table(row, column) = load(host, row, column);
      std::fill_n(host.at(row, column), size_of(host.dtype), kCanary);
    }
  }
  EXPECT_EQ(std::ranges::count(bytes, kCanary), std::ssize(bytes))
      << "canaries round a [" << host.rows << ", " << host.columns << "] output were overwritten";
  return table;
}

Matrix Tensor::view_in(std::vector<std::byte>& bytes) const {
  Matrix host = view_;
  host.data = bytes.data() + offset_;
  return host;
}

void Tensor::upload(const std::vector<std::byte>& bytes) const {
  copy(memory_.get(), view_.device, bytes.data(), {}, size_);
}

}  // namespace moe4::conformance
