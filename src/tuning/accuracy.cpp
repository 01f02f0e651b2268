#include "tuning/accuracy.hpp"

#include <cmath>
#include <utility>

#include "format/numbers.hpp"

namespace moe4 {
namespace {

float value_of(float value) { return value; }
float value_of(uint16_t bits) { return decode_bf16(bits); }

template <class Expected>
std::pair<double, double> sum_squares(const Matrix& actual, const Matrix& expected, int64_t row) {
  const auto* got = reinterpret_cast<const uint16_t*>(actual.at(row, 0));
  const auto* wanted = reinterpret_cast<const Expected*>(expected.at(row, 0));
  double error_squares = 0;
  double squares = 0;
#pragma omp simd reduction(+ : error_squares, squares)
  for (int64_t i = 0; i < actual.columns; ++i) {
    const double value = value_of(wanted[i]);
    const double error = value_of(got[i]) - value;
    error_squares += error * error;
    squares += value * value;
  }
  return {error_squares, squares};
}

double relative(double error_squares, double squares) {
  return error_squares == 0 ? 0 : std::sqrt(error_squares / squares);
}

}  // namespace

void Comparison::add(const Matrix& actual, const Matrix& expected) {
  for (int64_t row = 0; row < actual.rows; ++row) {
    const auto [error_squares, squares] = expected.dtype == DType::f32
                                              ? sum_squares<float>(actual, expected, row)
                                              : sum_squares<uint16_t>(actual, expected, row);
    error_squares_ += error_squares;
    squares_ += squares;
    const double error = relative(error_squares, squares);
    if (std::isnan(error) || error > worst_token_) worst_token_ = error;
  }
}

Errors Comparison::errors() const { return {relative(error_squares_, squares_), worst_token_}; }

}  // namespace moe4
