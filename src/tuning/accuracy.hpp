// How far one result is from another, and how far it may be.
#pragma once

#include "moe4/matrix.hpp"
#include "moe4/spec.hpp"

namespace moe4 {

/// Relative L2 errors.
struct Errors {
  double batch = 0;
  double token = 0;  ///< The worst token's.

  /// False if either is NaN.
  [[nodiscard]] bool within(Errors bounds) const {
    return batch <= bounds.batch && token <= bounds.token;
  }
};

/// Against float64 arithmetic on unrounded activations.
constexpr Errors error_bounds(Precision activations) {
  if (activations == Precision::bf16) return {0.005, 0.01};
  return activations == Precision::fp8 ? Errors{0.065, 0.25} : Errors{0.25, 0.5};
}

/// Sums errors over any number of rows.
class Comparison {
 public:
  /// Both are in host memory with contiguous rows. `actual` is BF16, and `expected` BF16 or FP32.
  void add(const Matrix& actual, const Matrix& expected);
  [[nodiscard]] Errors errors() const;

 private:
  double error_squares_ = 0;
  double squares_ = 0;
  double worst_token_ = 0;
};

}  // namespace moe4
