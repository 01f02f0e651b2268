// Shapes, activations, types and layouts.
#include <fmt/format.h>

#include <limits>

#include "harness.hpp"
#include "layer/validation.hpp"

namespace moe4::conformance {
namespace {

constexpr std::array kLayouts{Layout::padded, Layout::misaligned, Layout::ragged,
                              Layout::transposed, Layout::reversed};

void expect_matches(const Target& target, const LayerSpec& spec,
                    std::initializer_list<int64_t> token_counts) {
  Subject subject(target, random_weights(spec));
  for (const int64_t tokens : token_counts) subject.expect_matches(Call::random(spec, tokens));
}

TEST_P(Conformance, Mxfp4) { expect_matches(GetParam(), small_spec(Format::mxfp4), {1, 8, 129}); }
TEST_P(Conformance, Nvfp4) { expect_matches(GetParam(), small_spec(Format::nvfp4), {1, 8, 129}); }

TEST_P(Conformance, Activations) {
  using enum ActivationKind;
  for (const Format format : kFormats) {
    for (const Activation& activation :
         {kGptOssActivation, Activation{.limit = 1.5F}, Activation{geglu},
          Activation{situ, 4, 2.5F}, Activation{relu2}}) {
      LayerSpec spec = small_spec(format);
      spec.activation = activation;
      spec.has_bias = format == Format::mxfp4;
      expect_matches(GetParam(), spec, {3, 70});
    }
  }
}

TEST_P(Conformance, ClampsLargePreactivations) {
  for (const Activation& activation : {Activation{.limit = 10}, kGptOssActivation}) {
    LayerSpec spec = small_spec(Format::mxfp4);
    spec.activation = activation;
    spec.has_bias = true;
    Call call = Call::random(spec, 8);
    call.x = Table::random(8, spec.hidden, 1, 15);
    Subject(GetParam(), random_weights(spec)).expect_matches(call);
  }
}

TEST_P(Conformance, BiasesMayBeAbsentFromSomeMatrices) {
  LayerSpec spec = small_spec(Format::nvfp4);
  spec.has_bias = true;
  const auto weights = edited(random_weights(spec), [](int id, ExpertWeights& expert) {
    std::array{&expert.gate, &expert.up, &expert.down}[id % 3]->bias = {};
  });
  Subject(GetParam(), weights).expect_matches(Call::random(spec, 20));
}

TEST_P(Conformance, WeightsOnInput) {
  for (const Format format : kFormats) {
    LayerSpec spec = small_spec(format, 8, format == Format::mxfp4 ? 2 : 1);
    spec.weights_on_input = true;
    spec.has_bias = format == Format::mxfp4;
    expect_matches(GetParam(), spec, {1, 70});
  }
}

TEST_P(Conformance, PartialTiles) {
  for (const auto& [hidden, intermediate] :
       {std::pair{32, 32}, {288, 160}, {96, 672}, {544, 96}, {1056, 32}}) {
    LayerSpec spec = small_spec(Format::mxfp4, 4, 2, hidden, intermediate);
    spec.activation = kGptOssActivation;  // It maps a padded column's zeros to zero only by luck.
    spec.has_bias = true;
    expect_matches(GetParam(), spec, {2, 40});
  }
  for (const auto& [hidden, intermediate] : {std::pair{16, 16}, {256, 80}, {272, 144}, {48, 528}}) {
    expect_matches(GetParam(), small_spec(Format::nvfp4, 4, 2, hidden, intermediate), {2, 40});
  }
}

TEST_P(Conformance, ManyExperts) {
  expect_matches(GetParam(), small_spec(Format::mxfp4, 8, 8), {2});
  expect_matches(GetParam(), small_spec(Format::mxfp4, 1, 1), {1, 9});
  expect_matches(GetParam(), small_spec(Format::nvfp4, 512, 10, 64, 32), {1, 90});
  expect_matches(GetParam(), small_spec(Format::mxfp4, 1024, 22, 64, 32), {3, 70});
  expect_matches(GetParam(), small_spec(Format::nvfp4, 33, 32, 64, 32), {1, 33});
}

void expect_matches_on_one_expert(const Target& target, Format format,
                                  std::initializer_list<int64_t> token_counts) {
  Subject subject(target, random_weights(small_spec(format, 3, 1, 128, 128)));
  for (const int64_t tokens : token_counts) {
    Call call = Call::random(subject.spec(), tokens);
    call.ids = Table(tokens, 1, 1);
    subject.expect_matches(call, "all on one expert");
  }
}

TEST_P(Conformance, TokensOnTileEdges) {
  expect_matches_on_one_expert(GetParam(), Format::mxfp4, {2, 4, 5, 7, 8, 9, 16, 17, 33, 65, 300});
  expect_matches_on_one_expert(GetParam(), Format::nvfp4, {3, 6, 13, 15, 25, 31, 32, 64, 129});
}

TEST_P(Conformance, HeavyTokensOnTileEdges) {
  expect_matches_on_one_expert(GetParam(), Format::mxfp4, {63, 96, 127, 128, 193, 256, 257, 513});
  expect_matches_on_one_expert(GetParam(), Format::nvfp4, {49, 97, 192, 255, 385, 512, 700});
}

TEST_P(Conformance, HeavyBatch) {
  expect_matches(GetParam(), small_spec(Format::mxfp4, 16, 4, 128, 64), {4096});
}

TEST_P(Conformance, HeavyBatchInChunks) {
  Subject subject(GetParam(), random_weights(small_spec(Format::nvfp4, 4, 1, 64, 64)));
  const Call call = Call::random(subject.spec(), 33001);
  EXPECT_TRUE(subject.close(subject.run(call), subject.expected(call)));
}

TEST_P(Conformance, HeavyGptOssWidth) {
  LayerSpec spec = small_spec(Format::mxfp4, 3, 2, 2880, 2880);
  spec.activation = kGptOssActivation;
  spec.has_bias = true;
  expect_matches(GetParam(), spec, {1, 21});
}

TEST_P(Conformance, HeavyNemotronWidth) {
  LayerSpec spec = small_spec(Format::nvfp4, 2, 1, 2688, 1856);
  spec.activation = {ActivationKind::relu2};
  expect_matches(GetParam(), spec, {1, 40});
}

TEST_P(Conformance, TokenTypes) {
  for (const Format format : kFormats) {
    Subject subject(GetParam(), random_weights(small_spec(format)));
    for (const int64_t tokens : {3, 70}) {
      Call call = Call::random(subject.spec(), tokens);
      for (const DType dtype : token_types()) {
        call.dtype = dtype;
        subject.expect_matches(call);
      }
    }
  }
}

TEST_P(Conformance, IdAndWeightTypes) {
  Subject subject(GetParam(), random_weights(small_spec(Format::mxfp4)));
  Call call = Call::random(subject.spec(), 9);
  call.id_type = DType::i64;
  for (const DType dtype : kFloatTypes) {
    call.weight_type = dtype;
    subject.expect_matches(call, fmt::format("with {} weights", to_string(dtype)));
  }
}

TEST_P(Conformance, StridesAndAlignment) {
  Subject subject(GetParam(), random_weights(small_spec(Format::mxfp4, 4, 2, 288, 64)));
  for (size_t i = 0; i < kLayouts.size(); ++i) {
    for (const auto side : {&Call::x_layout, &Call::out_layout}) {
      Call call = Call::random(subject.spec(), side == &Call::x_layout ? 5 : 37);
      call.*side = call.routing_layout = kLayouts[i];
      call.dtype = token_types()[i % token_types().size()];
      subject.expect_matches(
          call, fmt::format("with x in layout {} and out in layout {}",
                            fmt::underlying(call.x_layout), fmt::underlying(call.out_layout)));
    }
  }
}

TEST_P(Conformance, NoTokens) {
  Subject subject(GetParam(), random_weights(small_spec(Format::mxfp4)));
  const Table out = subject.run(Call::random(subject.spec(), 0));
  EXPECT_EQ(out.rows, 0);
  const Matrix none = Matrix::dense(nullptr, DType::bf16, 0, subject.spec().hidden, device());
  EXPECT_NO_THROW(subject.layer().forward(none, none));
}

TEST_P(Conformance, RepeatedIdsEachCount) {
  Subject subject(GetParam(), random_weights(small_spec(Format::mxfp4, 8, 4)));
  for (const int64_t tokens : {1, 70}) {
    Call call = Call::random(subject.spec(), tokens);
    for (int64_t token = 0; token < tokens; ++token) call.ids(token, 2) = call.ids(token, 0);
    subject.expect_matches(call, "with one id twice");
    call.ids = Table(tokens, 4, 5);
    subject.expect_matches(call, "with every id the same");
  }
}

TEST_P(Conformance, InvalidIdsAddNothing) {
  LayerSpec spec = small_spec(Format::nvfp4);
  spec.has_bias = true;
  Subject subject(GetParam(), random_weights(spec));
  const std::array<double, 6> invalid{-1, 8, 0x7FFFFFFF, -0x1p31, 0x1p32 + 1, -0x1p63};
  for (const int64_t tokens : {6, 70}) {
    for (const DType id_type : kIntegerTypes) {
      Call call = Call::random(spec, tokens);
      call.id_type = id_type;
      for (int64_t token = 0; token < tokens; ++token) {
        call.ids(token, token % 2) = invalid[token % (id_type == DType::i32 ? 4 : 6)];
        call.weights(token, token % 2) = std::numeric_limits<double>::quiet_NaN();
      }
      call.ids.fill_row(3, -1);
      subject.expect_matches(call, fmt::format("with {} ids", to_string(id_type)));
    }
  }
}

TEST_P(Conformance, NoExpertChosenGivesZeros) {
  Subject subject(GetParam(), random_weights(small_spec(Format::mxfp4)), {.ep = {1, 2}});
  for (const int64_t tokens : {4, 70}) {
    Call call = Call::random(subject.spec(), tokens);
    call.ids = Table(tokens, 2, 3);
    EXPECT_EQ(subject.expected(call).values, Table(tokens, 256).values);
    subject.expect_matches(call);
  }
}

TEST_P(Conformance, NegativeAndZeroWeights) {
  Subject subject(GetParam(), random_weights(small_spec(Format::mxfp4)));
  Call call = Call::random(subject.spec(), 12);
  call.weights = Table::random(12, 2, 1, 30);
  call.weights.fill_row(4, 0);
  subject.expect_matches(call);
}

}  // namespace
}  // namespace moe4::conformance
