// The reference backend against values worked out by hand, since it is the measure of the others.
#include <gmock/gmock.h>

#include "harness.hpp"

namespace moe4::conformance {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

/// Experts that are zero, but for gate[5, 1] = 1.5 * 2, up[5, 30] = -4 / 2 and down[7, 5] = 3 * 4.
/// Expert 1's gate, up and down matrices are also scaled by 1/2, 3 and 1/4.
LayerWeights sparse_layer(const LayerSpec& spec) {
  const bool mx = spec.format == Format::mxfp4;
  return edited(random_weights(spec), [mx](int id, ExpertWeights& expert) {
    const auto set = [&](Fp4Matrix& matrix, int row, int byte, int codes, int scale, float global) {
      fill(matrix.codes, [&](int64_t r, int64_t c) { return r == row && c == byte ? codes : 0; });
      fill(matrix.scales, [&](int64_t r, int64_t block) {
        return r == row && block == byte / (mx ? 16 : 8) ? scale : 1;
      });
      matrix.global_scale = id == 1 ? global : 1;
      matrix.bias = {};
    };
    set(expert.gate, 5, 0, 0x30, mx ? 128 : 0x40, 0.5F);
    set(expert.up, 5, 15, 0x0E, mx ? 126 : 0x30, 3);
    set(expert.down, 7, 2, 0x50, mx ? 129 : 0x48, 0.25F);
  });
}

/// One token, for which expert 0's gate is 1.5 and its up is 2.5.
Table run_reference(const LayerWeights& weights, double first_weight, double second_weight) {
  const Layer layer(weights, Device{}, {.engine = {.backend = "reference"}});
  Call call{Table(1, 32, 9), {1, 2, {0, 1}}, {1, 2, {first_weight, second_weight}}, {}, DType::f32};
  call.x(0, 1) = 0.5;
  call.x(0, 30) = -1.25;
  return run(layer.engine(), layer.experts(), call);
}

double silu(double x) { return x / (1 + std::exp(-x)); }

TEST(Reference, ReadsCodesScalesAndWeights) {
  for (const Format format : kFormats) {
    Table expected(1, 32);
    expected(0, 7) = 0.25 * 12 * silu(1.5) * 2.5 + 2 * 3 * silu(0.75) * 7.5;
    EXPECT_THAT(run_reference(sparse_layer(small_spec(format, 2, 2, 32, 32)), 0.25, 2).values,
                Pointwise(DoubleNear(1e-5), expected.values));
  }
}

TEST(Reference, Activations) {
  using enum ActivationKind;
  const double gelu = 0.75 * (1 + std::tanh(std::sqrt(2 / M_PI) * (1.5 + 0.044715 * 3.375)));
  for (const auto& [activation, value] :
       {std::pair{Activation{swiglu, 1.702F, 1, 7}, silu(1.702 * 1.5) / 1.702 * 3.5},
        {{swiglu, 1, 1, 1.25F}, silu(1.25) * 2.25},
        {{geglu}, gelu * 2.5},
        {{situ, 4, 2}, 4 * std::tanh(1.5 / 4) * silu(1.5) / 1.5 * 2 * std::tanh(2.5 / 2)},
        {{relu2}, 6.25}}) {
    LayerSpec spec = small_spec(Format::mxfp4, 2, 2, 32, 32);
    spec.activation = activation;
    EXPECT_NEAR(run_reference(sparse_layer(spec), 1, 0)(0, 7), 12 * value, 2e-5);
  }
}

TEST(Reference, BiasesAndWeightsOnInput) {
  LayerSpec spec = small_spec(Format::nvfp4, 2, 2, 32, 32);
  spec.has_bias = true;
  const auto bias = Tensor::input(Table(1, 32, 0.5), DType::f16, {});
  const auto with_biases = [&] {
    return edited(sparse_layer(spec), [&](int id, ExpertWeights& expert) {
      if (id == 0) expert.gate.bias = expert.up.bias = expert.down.bias = bias.view();
    });
  };
  EXPECT_NEAR(run_reference(with_biases(), 2, 0)(0, 7), 2 * (12 * silu(2) * 3 + 0.5), 2e-5);
  spec.weights_on_input = true;
  EXPECT_NEAR(run_reference(with_biases(), 2, 0)(0, 7), 12 * silu(3.5) * 5.5 + 0.5, 2e-5);
}

/// Routes one token by a router whose matrix is the identity. Gives its ids, then its weights.
std::vector<double> route(const RoutingRule& rule, const std::vector<double>& input,
                          RouterWeights weights = {}) {
  const auto experts = static_cast<int>(input.size());
  LayerSpec spec = small_spec(Format::mxfp4, experts, 2);
  spec.routing = rule;
  Table identity(experts, experts);
  for (int e = 0; e < experts; ++e) identity(e, e) = 1;
  const auto matrix = Tensor::input(identity, DType::f32, {});
  weights.weight = matrix.view();
  const auto ids = Tensor::output(1, 2, DType::i32, {});
  const auto shares = Tensor::output(1, 2, DType::f32, {});
  Router(Engine(spec, 1, describe({}), {.backend = "reference"}), weights)
      .route({Tensor::input({1, experts, input}, DType::f32, {}).view()}, ids.view(),
             shares.view());
  return {ids.read()(0, 0), ids.read()(0, 1), shares.read()(0, 0), shares.read()(0, 1)};
}

auto routes_to(int first, int second, double first_weight, double second_weight) {
  return ElementsAre(first, second, DoubleNear(first_weight, 1e-6),
                     DoubleNear(second_weight, 1e-6));
}

TEST(Reference, ScoringRules) {
  // The exponentials are 1, 4, 2 and 3.
  const std::vector logits{0.0, std::log(4), std::log(2), std::log(3)};
  EXPECT_THAT(route({Scoring::softmax, false}, logits), routes_to(1, 3, 0.4, 0.3));
  EXPECT_THAT(route({Scoring::softmax, true, 7}, logits), routes_to(1, 3, 4, 3));
  EXPECT_THAT(route({Scoring::sigmoid, false}, logits), routes_to(1, 3, 0.8, 0.75));
  EXPECT_THAT(route({Scoring::sqrt_softplus, false}, logits),
              routes_to(1, 3, std::sqrt(std::log(5)), std::sqrt(std::log(4))));
  // The second group has the better pair, though the first has the best expert.
  EXPECT_THAT(route({Scoring::sigmoid, false, 1, 2, 1}, logits), routes_to(3, 2, 0.75, 2.0 / 3));

  const auto vector = Tensor::input({1, 4, {0.5, 0, 0, 0}}, DType::f32, {});
  EXPECT_THAT(route({Scoring::sigmoid, false}, logits, {.selection_bias = vector.view()}),
              routes_to(0, 1, 0.5, 0.8));
  EXPECT_THAT(route({Scoring::sigmoid, false}, {0, 0, -1, -1},
                    {.logit_bias = vector.view(), .expert_scale = vector.view()}),
              routes_to(0, 1, silu(0.5), 0));
}

TEST(Reference, RouterDividesByTheRmsAndScales) {
  const auto scale = Tensor::input({1, 4, {1, 1, 1, 3}}, DType::f32, {});
  // The mean square is 7, and 9 with the epsilon.
  EXPECT_THAT(
      route({Scoring::sigmoid, false, 1, 1, 1, 2}, {-3, 3, -3, 1}, {.input_scale = scale.view()}),
      routes_to(1, 3, silu(1), silu(1)));
}

}  // namespace
}  // namespace moe4::conformance
