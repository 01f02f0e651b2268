// Inputs that are hard for the cpu backend's integer activations.
#include <fmt/format.h>

#include "harness.hpp"

namespace moe4::conformance {
namespace {

Subject on_cpu(const LayerWeights& weights) {
  return {{"cpu", {.backend = "cpu"}, describe({})}, weights};
}

/// Sets the code of one column in every `period`, in one row in every `row_period`, and zeroes that
/// column's others.
void weaken_columns(const Fp4Matrix& matrix, int period, int code, int row_period) {
  fill(matrix.codes, [&](int64_t row, int64_t byte) {
    const auto codes = static_cast<int>(*matrix.codes.at(row, byte));
    return 2 * byte % period != 0 ? codes : (codes & 0xF0) | (row % row_period == 0 ? code : 0);
  });
}

TEST(FixedPoint, OutliersOfAnySizeInEveryBlock) {
  for (const Format format : kFormats) {
    for (const int code : {0, 1}) {
      const auto weights = edited(random_weights(small_spec(format)), [&](int id, auto& expert) {
        weaken_columns(expert.up, 8, code, 5);
        if (id % 2 == 0) weaken_columns(expert.gate, 8, code, 5);
      });
      Call call = Call::random(weights.spec, 40);
      for (int token = 0; token < call.x.rows; ++token) {
        for (int column = 0; column < call.x.columns; column += 8) {
          call.x(token, column) *= std::exp2(token / 2.0);
        }
      }
      on_cpu(weights).expect_matches(call, fmt::format("code {}", code));
    }
  }
}

TEST(FixedPoint, IgnoredOutliersInTheIntermediate) {
  for (const Format format : kFormats) {
    LayerSpec spec = small_spec(format);
    spec.has_bias = true;
    std::vector<float> biases(spec.intermediate);
    for (size_t feature = 0; feature < biases.size(); feature += 16) biases[feature] = 300;
    const auto weights = edited(random_weights(spec), [&](int /*id*/, ExpertWeights& expert) {
      expert.gate.bias = expert.up.bias =
          Matrix::dense(biases.data(), DType::f32, 1, spec.intermediate);
      weaken_columns(expert.down, 16, 0, 1);
    });
    on_cpu(weights).expect_matches(Call::random(spec, 40));
  }
}

TEST(FixedPoint, TheLargestSumsDoNotOverflow) {
  for (const Format format : kFormats) {
    const auto weights = edited(random_weights(small_spec(format)), [](int id, auto& expert) {
      fill(expert.up.codes, [&](int64_t, int64_t) { return id % 2 == 0 ? 0x77 : 0xFF; });
    });
    Call call = Call::random(weights.spec, 40);
    call.dtype = DType::f32;
    for (int token = 0; token < call.x.rows; ++token) {
      call.x.fill_row(token, std::nextafter(token % 2 == 0 ? 2.0F : -2.0F, 0.0F));
    }
    on_cpu(weights).expect_matches(call);
  }
}

TEST(FixedPoint, SmallBlocksMayHaveLargeWeights) {
  const auto octaves = [](int64_t block) { return static_cast<int>(block % 4 * 10); };
  const auto weights = edited(random_weights(small_spec(Format::mxfp4)), [&](int, auto& expert) {
    for (const Fp4Matrix& matrix : {expert.gate, expert.up}) {
      fill(matrix.scales, [&](int64_t row, int64_t block) {
        return static_cast<int>(*matrix.scales.at(row, block)) + octaves(block);
      });
    }
  });
  Call call = Call::random(weights.spec, 40);
  for (int64_t i = 0; i < std::ssize(call.x.values); ++i) {
    call.x.values[i] *= std::exp2(-octaves(i / 32));
  }
  on_cpu(weights).expect_matches(call);
}

}  // namespace
}  // namespace moe4::conformance
