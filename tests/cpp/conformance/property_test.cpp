// Random geometry, routing, scales and layouts. Set RC_PARAMS to try other seeds, or more cases.
#include <fmt/format.h>
#include <rapidcheck.h>

#include <cstdlib>

#include "harness.hpp"

namespace moe4::conformance {
namespace {

/// Both ends included.
int draw(int least, int most) { return *rc::gen::resize(100, rc::gen::inRange(least, most + 1)); }

LayerSpec draw_spec() {
  using enum ActivationKind;
  const std::array activations{Activation{}, kGptOssActivation, Activation{geglu},
                               Activation{situ, 4, 25}, Activation{relu2}};
  LayerSpec spec{.format = kFormats[draw(0, 1)], .experts = draw(1, 12)};
  const int block = block_size(spec.format);
  spec.top_k = draw(1, std::min(spec.experts, 4));
  spec.hidden = block * draw(64 / block, 448 / block);
  spec.intermediate = block * draw(64 / block, 320 / block);
  spec.activation = activations[draw(0, activations.size() - 1)];
  spec.has_bias = draw(0, 1) == 1;
  spec.weights_on_input = draw(0, 3) == 3;
  return spec;
}

LayerWeights draw_weights(const LayerSpec& spec) {
  const int seed = draw(0, 1000);
  const int spread = draw(1, spec.format == Format::mxfp4 ? 4 : 32);
  return edited(random_weights(spec, seed), [spread](int id, ExpertWeights& expert) {
    for (const Fp4Matrix& matrix : {expert.gate, expert.up, expert.down}) {
      fill(matrix.scales, [&](int64_t row, int64_t block) {
        return static_cast<int>(*matrix.scales.at(row, block)) -
               static_cast<int>((row * 5 + block * 3 + id) % spread);
      });
    }
  });
}

Call draw_call(const LayerSpec& spec) {
  const int tokens = draw(1, 4 << draw(0, 5));
  Call call = Call::random(spec, tokens, draw(0, 1000));
  const int favourite = draw(-1, spec.experts);
  const int period = draw(1, 8);
  for (size_t slot = 1; slot < call.ids.values.size(); slot += period) {
    call.ids.values[slot] = favourite;
  }
  call.dtype = draw(0, 3) == 3 ? DType::f16 : DType::bf16;
  for (Layout* layout : {&call.x_layout, &call.out_layout, &call.routing_layout}) {
    *layout = static_cast<Layout>(std::max(0, draw(-6, static_cast<int>(Layout::reversed))));
  }
  return call;
}

TEST_P(Conformance, HeavyRandomLayersMatchTheReference) {
  setenv("RC_PARAMS", "seed=1 max_success=40", /*replace=*/0);
  EXPECT_TRUE(rc::check([] {
    const LayerSpec spec = draw_spec();
    const int ranks = draw(1, std::min(spec.experts, 2));
    Subject subject(GetParam(), draw_weights(spec), {.ep = {draw(0, ranks - 1), ranks}});
    const Call call = draw_call(spec);
    const Table& expected = subject.expected(call);
    for (const std::string& tactic : subject.tactics(call)) {
      const testing::AssertionResult result = subject.close(subject.run(call, tactic), expected);
      if (!result) RC_FAIL(subject.label(call, tactic) + result.message());
    }
  }));
}

}  // namespace
}  // namespace moe4::conformance
