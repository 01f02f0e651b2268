// Each backend's router against the reference's.
#include <fmt/format.h>

#include <algorithm>

#include "harness.hpp"
#include "layer/validation.hpp"

namespace moe4::conformance {
namespace {

/// What FP32 sums may differ by. BF16 logits would be 20 times further off.
constexpr double kLogitError = 1e-4;

struct Routing {
  Table ids;
  Table weights;
};

/// A router and a call of it. Tables without columns are absent.
struct RouterCase {
  LayerSpec spec;
  Table weight;
  DType weight_type = DType::bf16;
  Table input_scale;
  Table logit_bias;
  Table selection_bias;
  Table expert_scale;
  Table token_experts;

  Table input;
  Table logits;
  Table token_ids;
  DType dtype = DType::bf16;
  Layout layout = {};

  RouterCase(int experts, int top_k, int width, int64_t tokens, const RoutingRule& rule = {})
      : spec(small_spec(Format::mxfp4, experts, top_k)),
        weight(Table::random(experts, width, 1, 1 / std::sqrt(width))),
        input(Table::random(tokens, width, 2)) {
    spec.routing = rule;
  }

  [[nodiscard]] int64_t tokens() const { return std::max(input.rows, logits.rows); }

  void pass_logits(Table values, DType type) {
    input = {};
    logits = std::move(values);
    dtype = type;
  }

  [[nodiscard]] Routing route(const DeviceInfo& info, const EngineOptions& options) const {
    const Device device = info.device;
    std::vector<Tensor> keep;
    const auto put = [&](const Table& table, DType type, Layout how = {}) {
      return keep.emplace_back(Tensor::input(table, type, device, how)).view();
    };
    const Router router(Engine(spec, spec.experts, info, options),
                        {put(weight, weight_type), put(input_scale, DType::f32),
                         put(logit_bias, DType::f32), put(selection_bias, DType::f32),
                         put(expert_scale, DType::f32), put(token_experts, DType::i64)});
    const auto ids = Tensor::output(tokens(), spec.top_k, DType::i32, device);
    const auto weights = Tensor::output(tokens(), spec.top_k, DType::f32, device);
    const DirtyScratch scratch(router.scratch_bytes(tokens()), device);
    router.route(
        {put(input, dtype, layout), put(logits, dtype, layout), put(token_ids, DType::i64, layout)},
        ids.view(), weights.view(), {.scratch = scratch.bytes()});
    return {ids.read(), weights.read()};
  }

  [[nodiscard]] Routing expected() const { return route(describe({}), {.backend = "reference"}); }

  /// Whether the reference gives these ids for logits within rounding error of the token's.
  [[nodiscard]] bool near_tie(int64_t token, const Table& ids) const {
    constexpr int kTries = 64;
    const Table exact =
        logits.rows != 0 ? logits.slice(token, 1).rounded_to(dtype) : product(token);
    RouterCase nudged = *this;
    nudged.pass_logits(Table::random(kTries, spec.experts, 3, kLogitError / 3), DType::f32);
    for (int64_t i = 0; i < int64_t{kTries} * spec.experts; ++i) {
      nudged.logits.values[i] += exact.values[i % spec.experts];
    }
    const Table tried = nudged.expected().ids;
    for (int i = 0; i < kTries; ++i) {
      if (tried.slice(i, 1).values == ids.values) return true;
    }
    return false;
  }

 private:
  [[nodiscard]] Table product(int64_t token) const {
    const Table x = input.slice(token, 1).rounded_to(dtype);
    const Table matrix = weight.rounded_to(weight_type);
    double mean_square = spec.routing.rms_epsilon;
    for (const double value : x.values)
      mean_square += value * value / static_cast<double>(x.columns);
    const double rms = spec.routing.rms_epsilon > 0 ? std::sqrt(mean_square) : 1;
    Table sums = logit_bias.columns != 0 ? logit_bias : Table(1, spec.experts);
    for (int e = 0; e < spec.experts; ++e) {
      for (int64_t i = 0; i < x.columns; ++i) {
        sums(0, e) +=
            matrix(e, i) * x(0, i) / rms * (input_scale.rows != 0 ? input_scale(0, i) : 1);
      }
    }
    return sums;
  }
};

void expect_routes_alike(const Target& target, const RouterCase& test) {
  const Routing actual = test.route(target.device, target.engine);
  const Routing expected = test.expected();
  const std::string label = fmt::format(
      "{} router M={} E={} k={} width={} {} groups={} {} x {}: ", target.name, test.tokens(),
      test.spec.experts, test.spec.top_k, test.input.columns, to_string(test.spec.routing.scoring),
      test.spec.routing.groups, to_string(test.dtype), to_string(test.weight_type));
  for (int64_t token = 0; token < test.tokens(); ++token) {
    const Table ids = actual.ids.slice(token, 1);
    if (ids.values != expected.ids.slice(token, 1).values) {
      ASSERT_TRUE(test.token_ids.rows == 0 && test.near_tie(token, ids))
          << label << "token " << token << " has ids " << testing::PrintToString(ids.values)
          << " for " << testing::PrintToString(expected.ids.slice(token, 1).values);
      continue;
    }
    for (int choice = 0; choice < test.spec.top_k; ++choice) {
      const double weight = expected.weights(token, choice);
      ASSERT_NEAR(actual.weights(token, choice), weight, 2 * kLogitError * std::abs(weight))
          << label << "token " << token << "'s weight " << choice;
    }
  }
}

TEST_P(Conformance, RouterShapes) {
  for (const auto& [experts, top_k, width] :
       {std::array{8, 2, 256}, {1, 1, 16}, {33, 32, 100}, {128, 8, 288}, {1024, 32, 72}}) {
    for (const int64_t tokens : {1, 3, 17, 65}) {
      expect_routes_alike(GetParam(), {experts, top_k, width, tokens});
    }
  }
}

TEST_P(Conformance, HeavyRouterShapes) {
  for (const int64_t tokens : {1, 8, 16, 64, 300}) {
    expect_routes_alike(GetParam(), {32, 4, 2880, tokens});
  }
  expect_routes_alike(GetParam(), {256, 8, 7168, 5});
  expect_routes_alike(GetParam(), {1024, 22, 256, 257});
  expect_routes_alike(GetParam(), {16, 2, 64, 17000});
}

TEST_P(Conformance, RouterRules) {
  using enum Scoring;
  for (const RoutingRule& rule : std::initializer_list<RoutingRule>{{softmax, false},
                                                                    {softmax, true, 1, 1, 1, 1e-6F},
                                                                    {sigmoid, false},
                                                                    {sigmoid, true, 2.5F, 8, 4},
                                                                    {sigmoid, true, 1, 32, 5},
                                                                    {sqrt_softplus, true, 1.5F}}) {
    for (const int64_t tokens : {2, 70}) {
      RouterCase test(96, 6, 160, tokens, rule);
      if (rule.rms_epsilon > 0) {
        test.input = Table::random(tokens, 160, 4, 40);
        test.input_scale = Table::random(1, 160, 5);
        test.expert_scale = Table::random(1, 96, 6);
      }
      expect_routes_alike(GetParam(), test);
      test.logit_bias = Table::random(1, 96, 7, 0.3);
      test.selection_bias = Table::random(1, 96, 8, 0.05);
      expect_routes_alike(GetParam(), test);
    }
  }
}

TEST_P(Conformance, RouterLogitsAreFp32ForEveryType) {
  for (const int64_t tokens : {2, 70}) {
    RouterCase test(40, 4, 288, tokens);
    for (const DType weight_type : {DType::bf16, DType::f16, DType::f32}) {
      for (const DType dtype : token_types()) {
        test.weight_type = weight_type;
        test.dtype = dtype;
        expect_routes_alike(GetParam(), test);
      }
    }
  }
}

TEST_P(Conformance, RouterStrides) {
  for (const Layout layout :
       {Layout::padded, Layout::misaligned, Layout::ragged, Layout::transposed, Layout::reversed}) {
    for (const int64_t tokens : {2, 70}) {
      RouterCase test(16, 4, 104, tokens);
      test.layout = layout;
      expect_routes_alike(GetParam(), test);
    }
  }
}

TEST_P(Conformance, RouterFromLogitsAlone) {
  for (const DType dtype : kFloatTypes) {
    RouterCase test(256, 8, 0, 0);
    test.weight = {};
    test.layout = dtype == DType::f32 ? Layout::ragged : Layout::dense;
    test.pass_logits(Table::random(37, 256, 1, 2.5), dtype);
    for (double& logit : test.logits.values) logit = std::clamp(logit - 12.5, -20.0, -5.0);
    expect_routes_alike(GetParam(), test);
  }
}

TEST_P(Conformance, RouterTiesGoToTheLowerId) {
  RouterCase test(70, 4, 64, 2);
  test.input = Table(2, 64);
  EXPECT_EQ(test.route(GetParam().device, GetParam().engine).ids.values,
            (std::vector<double>{0, 1, 2, 3, 0, 1, 2, 3}));
  test.pass_logits(Table(1, 70), DType::f32);
  test.logits(0, 69) = test.logits(0, 37) = test.logits(0, 5) = 1;
  EXPECT_EQ(test.route(GetParam().device, GetParam().engine).ids.values,
            (std::vector<double>{5, 37, 69, 0}));
}

TEST_P(Conformance, RouterByHash) {
  for (const int64_t tokens : {4, 70}) {
    RouterCase test(16, 3, 64, tokens, {Scoring::sqrt_softplus, true, 1.5F});
    test.token_experts = Call::random(test.spec, 50).ids;
    test.token_ids = Table(tokens, 1);
    for (int token = 0; token < tokens; ++token) test.token_ids(token, 0) = token * 17 % 53 - 1;
    expect_routes_alike(GetParam(), test);
  }
}

TEST_P(Conformance, RouterKeepsANanToItsToken) {
  for (const int64_t tokens : {4, 70}) {
    RouterCase test(64, 6, 96, tokens, {Scoring::sigmoid, true, 1, 4, 2});
    const Routing clean = test.route(GetParam().device, GetParam().engine);
    test.input.fill_row(0, NAN);
    test.input.fill_row(1, INFINITY);
    const Routing routing = test.route(GetParam().device, GetParam().engine);
    EXPECT_TRUE(routing.ids.slice(2, tokens - 2).same_bits(clean.ids.slice(2, tokens - 2)));
    EXPECT_TRUE(routing.weights.slice(2, tokens - 2).same_bits(clean.weights.slice(2, tokens - 2)));
    for (const double id : routing.ids.values) ASSERT_TRUE(id >= 0 && id < 64) << id;
  }
}

/// Routes with the layer's own router.
Table forward(const Layer& layer, const Table& values) {
  const Device device = layer.engine().device();
  const auto x = Tensor::input(values, DType::bf16, device);
  const auto out = Tensor::output(values.rows, values.columns, DType::bf16, device);
  const DirtyScratch scratch(layer.scratch_bytes(values.rows), device);
  layer.forward(x.view(), out.view(), {}, {.scratch = scratch.bytes()});
  return out.read();
}

TEST_P(Conformance, RouterAndExpertsInOneCall) {
  const LayerWeights weights = random_weights(small_spec(Format::mxfp4));
  Subject subject(GetParam(), weights);
  for (const int64_t tokens : {1, 70}) {
    Call call = Call::random(weights.spec, tokens);
    const auto x = Tensor::input(call.x, call.dtype, device());
    const auto ids = Tensor::output(tokens, 2, DType::i32, device());
    const auto shares = Tensor::output(tokens, 2, DType::f32, device());
    subject.layer().router().route({x.view()}, ids.view(), shares.view());
    call.ids = ids.read();
    call.weights = shares.read();
    EXPECT_TRUE(subject.close(forward(subject.layer(), call.x), subject.expected(call)))
        << subject.label(call, "");
  }
}

TEST_P(Conformance, RouterIsBatchInvariantOnRequest) {
  EngineOptions options = GetParam().engine;
  options.batch_invariant = true;
  RouterCase test(32, 4, 1056, 257);
  const Routing all = test.route(GetParam().device, options);
  for (const int64_t tokens : {64, 16, 4, 1}) {
    test.input = test.input.slice(test.input.rows - tokens, tokens);
    const Routing some = test.route(GetParam().device, options);
    EXPECT_TRUE(some.weights.same_bits(all.weights.slice(257 - tokens, tokens))) << tokens;
  }
}

}  // namespace
}  // namespace moe4::conformance
