// Scales and inputs at the ends of their ranges.
#include <fmt/format.h>

#include "format/numbers.hpp"
#include "harness.hpp"
#include "moe4/error.hpp"

namespace moe4::conformance {
namespace {

void set_scales(const Fp4Matrix& matrix, int bits) {
  fill(matrix.scales, [&](int64_t /*row*/, int64_t /*block*/) { return bits; });
}

/// A lossy precision may refuse scales that it cannot keep, but never lose them silently.
std::optional<Subject> load_unless_refused(const Target& target, const LayerWeights& weights) {
  try {
    return Subject(target, weights);
  } catch (const Error& error) {
    if (target.engine.activations == Precision::bf16) throw;
    EXPECT_NE(std::string_view(error.what()).find("scale"), std::string_view::npos) << error.what();
    return std::nullopt;
  }
}

TEST_P(Conformance, ZeroExpertAndZeroToken) {
  for (const Format format : kFormats) {
    const auto weights = edited(random_weights(small_spec(format)), [](int id, auto& expert) {
      if (id != 3) return;
      for (const Fp4Matrix& matrix : {expert.gate, expert.up, expert.down}) {
        fill(matrix.codes, [](int64_t /*row*/, int64_t /*column*/) { return 0; });
        set_scales(matrix, 0);
      }
    });
    Call call = Call::random(weights.spec, 8);
    call.x.fill_row(2, 0);
    call.ids(0, 0) = call.ids(5, 0) = call.ids(5, 1) = 3;
    Subject(GetParam(), weights).expect_matches(call);
  }
}

TEST_P(Conformance, EachMatrixKeepsItsGlobalScale) {
  for (const Format format : kFormats) {
    for (const auto& factors : {std::pair{0.8F, 1.0F}, {0.2F, 2.0F}, {2.0F, 0.2F}}) {
      const auto weights = edited(random_weights(small_spec(format)), [=](int id, auto& expert) {
        expert.gate.global_scale *= factors.first;
        expert.up.global_scale *= factors.second;
        expert.down.global_scale *= id % 2 == 0 ? 1.3F : -0.7F;
      });
      Subject(GetParam(), weights).expect_matches(Call::random(weights.spec, 8));
    }
  }
}

TEST_P(Conformance, UnusableInputScalesDoNoHarm) {
  const LayerWeights plain = random_weights(small_spec(Format::nvfp4));
  const auto weights = edited(plain, [](int id, ExpertWeights& expert) {
    const float scale = std::array{0.0F, 1e-40F, INFINITY, 1 / 2600.0F * 16}[id % 4];
    expert.gate.input_scale = expert.up.input_scale = expert.down.input_scale = scale;
  });
  Subject(GetParam(), weights).expect_matches(Call::random(plain.spec, 16));
}

TEST_P(Conformance, EveryRowKeepsItsOwnScale) {
  for (const Format format : kFormats) {
    // From 2^-9 (subnormal) to 448, or over 23 octaves.
    const auto scale = [format](int64_t row, int64_t /*block*/) {
      return static_cast<int>(format == Format::nvfp4 ? 1 + row % 126 : 105 + row % 23);
    };
    const auto weights = edited(random_weights(small_spec(format)), [&](int /*id*/, auto& expert) {
      fill(expert.down.scales, scale);
      expert.down.global_scale = 1;
    });
    auto subject = load_unless_refused(GetParam(), weights);
    if (!subject) continue;
    const Call call = Call::random(weights.spec, 64);
    const auto at_unit_scale = [&](Table out) {
      for (int64_t i = 0; i < std::ssize(out.values); ++i) {
        out.values[i] /= decode_scale(format, scale(i % out.columns, 0));
      }
      return out.transposed();
    };
    for (const std::string& tactic : subject->tactics(call)) {
      EXPECT_TRUE(subject->close(at_unit_scale(subject->run(call, tactic)),
                                 at_unit_scale(subject->expected(call))))
          << subject->label(call, tactic) << "rows here are the down matrix's";
    }
  }
}

TEST_P(Conformance, EveryCodeAndScaleIsExact) {
  if (lossy()) return;
  for (const Format format : kFormats) {
    // The up matrix is the identity, so token t reads out column t of the down matrix.
    LayerSpec spec = small_spec(format, 1, 1, 128, 64);
    spec.activation = {ActivationKind::relu2};
    const int one = format == Format::mxfp4 ? 127 : encode_e4m3(1);
    const auto weights = edited(random_weights(spec), [&](int /*id*/, ExpertWeights& expert) {
      fill(expert.up.codes,
           [](int64_t row, int64_t i) { return row / 2 == i ? 2 << row % 2 * 4 : 0; });
      set_scales(expert.up, one);
      fill(expert.down.codes, [](int64_t /*row*/, int64_t i) { return i % 8 * 0x22 + 0x10; });
      fill(expert.down.scales, [&](int64_t row, int64_t block) {
        return block == 0 ? static_cast<int>(format == Format::mxfp4 ? 64 + row : row % 127) : one;
      });
      expert.up.global_scale = expert.down.global_scale = 1;
    });
    Call call{Table(64, 128), Table(64, 1), Table(64, 1, 1)};
    for (int token = 0; token < 64; ++token) call.x(token, token) = 1;
    Subject subject(GetParam(), weights);
    for (const std::string& tactic : subject.tactics(call)) {
      EXPECT_TRUE(subject.run(call, tactic).values == subject.expected(call).values)
          << subject.label(call, tactic);
    }
  }
}

TEST_P(Conformance, ScalesFarFromOne) {
  for (const int octaves : {-40, -12, 12, 40}) {
    const auto shift = [](const Fp4Matrix& matrix, int by) {
      fill(matrix.scales, [&](int64_t row, int64_t block) {
        return static_cast<int>(*matrix.scales.at(row, block)) + by;
      });
    };
    const auto weights =
        edited(random_weights(small_spec(Format::mxfp4)), [&](int /*id*/, ExpertWeights& expert) {
          shift(expert.up, octaves);
          shift(expert.down, -octaves);
        });
    Subject(GetParam(), weights)
        .expect_matches(Call::random(weights.spec, 8), fmt::format("up scaled by 2^{}", octaves));
  }
}

TEST_P(Conformance, NegativeBlockScales) {
  const auto weights = edited(random_weights(small_spec(Format::nvfp4)), [](int, auto& expert) {
    for (const Fp4Matrix& matrix : {expert.gate, expert.down}) {
      fill(matrix.scales, [&](int64_t row, int64_t block) {
        return static_cast<int>(*matrix.scales.at(row, block)) | ((row + block) % 3 == 0) << 7;
      });
    }
  });
  if (auto subject = load_unless_refused(GetParam(), weights)) {
    subject->expect_matches(Call::random(weights.spec, 8));
  }
}

// 1.5 times a scale of 1.75 is as far from an E4M3 as can be. Some slabs have only such scales.
TEST_P(Conformance, ScalesThatFoldBadlyIntoFp8) {
  LayerSpec spec = small_spec(Format::nvfp4);
  spec.hidden = 5 * 64;
  const auto weights = edited(random_weights(spec), [](int, auto& expert) {
    for (const Fp4Matrix& matrix : {expert.gate, expert.up, expert.down}) {
      fill(matrix.scales, [](int64_t row, int64_t block) {
        return encode_e4m3(row / 64 == 1 ? 128.0F : 112.0F * static_cast<float>(1 + block % 2));
      });
    }
  });
  Subject(GetParam(), weights).expect_matches(Call::random(spec, 150));
}

TEST_P(Conformance, RawSumsPastTheRangeOfFp16) {
  const auto weights = edited(random_weights(small_spec(Format::nvfp4)), [](int, auto& expert) {
    for (Fp4Matrix* matrix : {&expert.gate, &expert.up, &expert.down}) {
      set_scales(*matrix, encode_e4m3(448));
      matrix->global_scale = 1e-4F;
    }
  });
  Call call = Call::random(weights.spec, 8);
  call.dtype = DType::f16;
  call.x = Table::random(8, 256, 1, 20);
  Subject(GetParam(), weights).expect_matches(call);
}

TEST_P(Conformance, TokensOfVeryDifferentSizes) {
  for (const Format format : kFormats) {
    Subject subject(GetParam(), random_weights(small_spec(format)));
    const std::array sizes{1e-8, 1e-4, 1.2, 2.7, 5.5, 300.0, 1e5, 1e8};
    Call call = Call::random(subject.spec(), sizes.size());
    for (int token = 0; token < std::ssize(sizes); ++token) {
      call.x.set_rows(token, Table::random(1, 256, token, sizes[token]));
    }
    subject.expect_matches(call);
  }
}

TEST_P(Conformance, OutliersDoNotSwampTheOtherChannels) {
  // As in trained models, the weights ignore the channel that holds the outliers.
  const auto weights = edited(random_weights(small_spec(Format::mxfp4)), [](int, auto& expert) {
    for (const Fp4Matrix& matrix : {expert.gate, expert.up}) {
      fill(matrix.codes.slice_columns(20, 1), [](int64_t, int64_t) { return 0; });
    }
  });
  Call call = Call::random(weights.spec, 20);
  for (int token = 0; token < 20; ++token) call.x(token, 40) = lossy() ? 100 : 3e4;
  Subject(GetParam(), weights).expect_matches(call);
}

}  // namespace
}  // namespace moe4::conformance
