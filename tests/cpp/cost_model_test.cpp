// The untuned choices on a described H100, against what was fastest on a real one.
#include <gmock/gmock.h>

#include "moe4/models.hpp"
#include "moe4/support.hpp"

namespace moe4 {
namespace {

class CostModel : public testing::Test {
 protected:
  void SetUp() override {
    if (query_support(model_spec("gpt-oss-20b"), 1, h100()).backend != "sm90") {
      GTEST_SKIP() << "this build has no Hopper code";
    }
  }

  static DeviceInfo h100() {
    DeviceInfo device = assume_device("sm_90");
    device.multiprocessors = 132;
    device.bytes_per_second = 3.352e12;
    device.cycles_per_second = 1.98e9;
    return device;
  }

  static std::string choice(const LayerSpec& spec, int64_t tokens,
                            const EngineOptions& options = {}) {
    return Engine(spec, spec.experts, h100(), options).tactics(tokens).front();
  }
};

TEST_F(CostModel, TilesWidenAsExpertsGetMoreTokens) {
  const LayerSpec spec = model_spec("gpt-oss-20b");
  EXPECT_EQ(choice(spec, 1), "stream-1x8");
  EXPECT_EQ(choice(spec, 4), "tile-256x64");
  EXPECT_EQ(choice(spec, 256), "tile-256x64");
  EXPECT_EQ(choice(spec, 1024), "tile-192x176");
  EXPECT_EQ(choice(spec, 16384), "tile-128x256");
}

TEST_F(CostModel, SmallExpertsStreamForLonger) {
  EXPECT_EQ(choice(model_spec("qwen3-30b-a3b"), 4), "stream-1x8");
  EXPECT_EQ(choice(model_spec("qwen3-30b-a3b"), 16), "tile-256x64");
}

TEST_F(CostModel, AShardWithFewSlicesSplitsThem) {
  LayerSpec spec = model_spec("deepseek-v3");
  spec.intermediate /= 8;
  EXPECT_EQ(choice(spec, 1), "stream-2x8");
}

TEST_F(CostModel, Fp8IsUsedOnlyWhereItIsFaster) {
  const EngineOptions fp8{.activations = Precision::fp8};
  EXPECT_EQ(choice(model_spec("gpt-oss-20b"), 64, fp8), "tile-256x64");
  EXPECT_EQ(choice(model_spec("gpt-oss-20b"), 1024, fp8), "fp8-192x176");
  EXPECT_EQ(choice(model_spec("gpt-oss-20b"), 16384, fp8), "fp8-128x256");
}

TEST_F(CostModel, BatchInvarianceTakesTheNarrowestTileForOneToken) {
  for (const char* model : {"gpt-oss-20b", "qwen3-30b-a3b"}) {
    EXPECT_EQ(choice(model_spec(model), 1, {.batch_invariant = true}), "tile-256x64");
  }
}

TEST_F(CostModel, Sm80HasItsOwnCosts) {
  const EngineOptions sm80{.backend = "sm80"};
  EXPECT_EQ(choice(model_spec("minimax-m2"), 64, sm80), "tile-128x32");
  EXPECT_EQ(choice(model_spec("minimax-m2"), 4096, sm80), "tile-256x64");
}

}  // namespace
}  // namespace moe4
