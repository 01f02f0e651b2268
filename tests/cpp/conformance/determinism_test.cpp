// What a token's bits may not depend on.
#include <future>

#include "harness.hpp"

namespace moe4::conformance {
namespace {

void expect_same_bits_each_time(const Target& target, int runs) {
  const Subject subject(target, random_weights(small_spec(Format::mxfp4, 16, 8, 128, 128)));
  const Engine& engine = subject.layer().engine();
  const Device device = engine.device();
  for (const int64_t tokens : {2, 64}) {
    const Call call = Call::random(subject.spec(), tokens);
    const auto x = Tensor::input(call.x, call.dtype, device);
    const auto ids = Tensor::input(call.ids, call.id_type, device);
    const auto weights = Tensor::input(call.weights, call.weight_type, device);
    for (const std::string& tactic : subject.tactics(call)) {
      // The calls go back to back, so that one's end may overlap the next one's start.
      const auto outs = Tensor::output(runs * tokens, call.x.columns, call.dtype, device);
      for (int i = 0; i < runs; ++i) {
        const Matrix out = outs.view().slice_rows(i * tokens, tokens);
        subject.layer().forward({x.view(), ids.view(), weights.view(), {}, out},
                                {.tactic = tactic});
      }
      const Table all = outs.read();
      const Table alone = subject.run(call, tactic);
      int different = 0;
      for (int i = 0; i < runs; ++i) different += !all.slice(i * tokens, tokens).same_bits(alone);
      EXPECT_EQ(different, 0) << subject.label(call, tactic) << "runs with other bits";
    }
  }
}

TEST_P(Conformance, SameBitsEachTime) { expect_same_bits_each_time(GetParam(), 3); }
TEST_P(Conformance, HeavySameBitsInAHundredRuns) { expect_same_bits_each_time(GetParam(), 100); }

TEST_P(Conformance, OtherTokensChangeNothing) {
  for (const Format format : kFormats) {
    const Subject subject(GetParam(), random_weights(small_spec(format, 4, 3, 544, 160)));
    for (const int64_t tokens : {8, 90}) {
      const Call call = Call::random(subject.spec(), tokens);
      Call poisoned = call;
      Call rerouted = call;
      for (int64_t token = 0; token < tokens; ++token) {
        if (token >= 2 && token < 5) continue;
        poisoned.x.fill_row(token, token % 2 == 0 ? NAN : INFINITY);
        if (token % 3 == 0) poisoned.weights.fill_row(token, NAN);
        rerouted.ids.fill_row(token, token % 2 == 0 ? -1 : 1);
      }
      for (const std::string& tactic : subject.tactics(call)) {
        const Table kept = subject.run(call, tactic).slice(2, 3);
        const Table beside_nans = subject.run(poisoned, tactic);
        EXPECT_TRUE(beside_nans.slice(2, 3).same_bits(kept))
            << subject.label(call, tactic) << "another token's NaN changed this one";
        EXPECT_TRUE(subject.run(rerouted, tactic).slice(2, 3).same_bits(kept))
            << subject.label(call, tactic) << "another token's routing changed this one";
      }
    }
  }
}

TEST_P(Conformance, ANanIsNotHidden) {
  for (const Activation& activation : {kGptOssActivation, Activation{ActivationKind::relu2}}) {
    LayerSpec spec = small_spec(Format::mxfp4);
    spec.activation = activation;
    Call call = Call::random(spec, 8);
    call.x(3, 77) = NAN;
    Subject(GetParam(), random_weights(spec)).expect_matches(call);
  }
}

TEST_P(Conformance, OneScratchServesCallAfterCall) {
  const Subject subject(GetParam(), random_weights(small_spec(Format::nvfp4)));
  const Layer& layer = subject.layer();
  const DirtyScratch scratch(layer.engine().scratch_bytes(70), device());
  for (const int64_t tokens : {8, 1, 70, 4, 2}) {
    const Call call = Call::random(subject.spec(), tokens, tokens);
    // Scratch of any alignment will do.
    const auto bytes = scratch.bytes().subspan(tokens == 4 ? 1 : 0);
    for (const std::string& tactic : subject.tactics(call)) {
      EXPECT_TRUE(run(layer.engine(), layer.experts(), call, {nullptr, bytes, tactic})
                      .same_bits(subject.run(call, tactic)))
          << subject.label(call, tactic);
    }
  }
}

TEST_P(Conformance, ScratchNeverShrinksAndKeepsItsLimit) {
  const Engine engine(small_spec(Format::nvfp4, 256, 8, 7168, 2560), 256, GetParam().device,
                      GetParam().engine);
  size_t previous = 0;
  for (int64_t tokens = 0; tokens <= kMaxTokens; tokens += 1 + tokens / 16) {
    const size_t bytes = engine.scratch_bytes(tokens);
    ASSERT_GE(bytes, previous) << tokens << " tokens";
    ASSERT_LE(bytes, kMaxScratchBytes) << tokens << " tokens";
    previous = bytes;
  }
}

TEST_P(Conformance, BatchInvariance) {
  for (const Format format : kFormats) {
    const LayerSpec spec = small_spec(format, 4, 3, 544, 160);
    const Subject subject(GetParam(), random_weights(spec), {.engine = {.batch_invariant = true}});
    const Call token = Call::random(spec, 1, 99);
    const Table alone = subject.run(token);
    for (const int64_t tokens : {1, 4, 16, 64, 257}) {
      Call call = Call::random(spec, tokens);
      const std::array places{int64_t{0}, tokens / 3, tokens - 1};
      for (const int64_t place : places) call.set_tokens(place, token);
      for (const std::string& tactic : subject.tactics(call)) {
        const Table out = subject.run(call, tactic);
        for (const int64_t place : places) {
          EXPECT_TRUE(out.slice(place, 1).same_bits(alone))
              << subject.label(call, tactic) << "row " << place << " differs from the token alone";
        }
      }
    }
  }
}

TEST_P(Conformance, SeveralThreadsShareALayer) {
  const Subject subject(GetParam(), random_weights(small_spec(Format::mxfp4)));
  std::vector<std::future<int>> threads;
  for (const int64_t tokens : {1, 5, 40}) {
    const Call call = Call::random(subject.spec(), tokens, tokens);
    threads.push_back(std::async(std::launch::async, [&, call, alone = subject.run(call)] {
      const Layer& layer = subject.layer();
      int different = 0;
      for (int i = 0; i < 10; ++i) {
        different += !run(layer.engine(), layer.experts(), call).same_bits(alone);
      }
      return different;
    }));
  }
  for (auto& thread : threads) EXPECT_EQ(thread.get(), 0);
}

}  // namespace
}  // namespace moe4::conformance
