// What only the C++ interface shows. The dialects and refusals are tested through Python.
#include "moe4/checkpoint.hpp"

#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "moe4/error.hpp"
#include "moe4/layer.hpp"
#include "moe4/models.hpp"

namespace moe4 {
namespace {

/// One gpt-oss layer of two 32 x 32 experts, at an odd offset in its file.
class GptOssFolder : public testing::Test {
 protected:
  void SetUp() override {
    create_directory(folder);
    std::ofstream(folder / "config.json")
        << R"({"model_type": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 1,
               "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
               "quantization_config": {"quant_method": "mxfp4"}})";
    nlohmann::json header;
    int size = 0;
    const auto add = [&](const std::string& name, bool bf16, const std::vector<int>& shape) {
      const int start = size;
      size += std::reduce(shape.begin(), shape.end(), bf16 ? 2 : 1, std::multiplies());
      header["model.layers.0.mlp." + name] = {
          {"dtype", bf16 ? "BF16" : "U8"}, {"shape", shape}, {"data_offsets", {start, size}}};
    };
    for (const auto& [name, rows] :
         {std::pair<std::string, int>{"experts.gate_up_proj", 64}, {"experts.down_proj", 32}}) {
      add(name + "_blocks", false, {2, rows, 1, 16});
      add(name + "_scales", false, {2, rows, 1});
      add(name + "_bias", true, {2, rows});
    }
    add("router.weight", true, {2, 32});
    add("router.bias", true, {2});
    std::string text = header.dump();
    text.resize(text.size() | 1, ' ');
    const uint64_t length = text.size();
    std::ofstream(file, std::ios::binary).write(reinterpret_cast<const char*>(&length), 8)
        << text << std::string(size, '\x3f');
  }

  void TearDown() override { remove_all(folder); }

  std::filesystem::path folder = testing::TempDir() + std::to_string(std::random_device()());
  std::filesystem::path file = folder / "model.safetensors";
};

TEST_F(GptOssFolder, GivesViewsOfTheFileThatOutliveTheCheckpoint) {
  const ExpertWeights expert = Checkpoint(folder).layer(0).expert(1);
  EXPECT_EQ(expert.up.codes.at(0, 0), expert.gate.codes.at(0, 16));
  EXPECT_EQ(expert.up.codes.row_stride, 32);
  EXPECT_EQ(*expert.up.codes.at(31, 15), std::byte{0x3f});
}

TEST_F(GptOssFolder, RunsFromUnalignedTensors) {
  const Layer layer(Checkpoint(folder).layer(0), Device{});
  std::vector<float> x(32, 1);
  std::vector<float> y(32);
  layer.forward(Matrix::dense(x.data(), DType::f32, 1, 32),
                Matrix::dense(y.data(), DType::f32, 1, 32));
  // The scales are 2^-64, which leaves the down bias: 0x3f3f in BF16.
  EXPECT_THAT(y, testing::Each(testing::FloatEq(0.74609375F)));
}

TEST_F(GptOssFolder, RefusesTheFileWhereverItIsCut) {
  for (int64_t size = static_cast<int64_t>(file_size(file)) - 1; size >= 0; size -= 7) {
    resize_file(file, size);
    EXPECT_THAT([&] { return Checkpoint(folder).layer(0); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("download it again")));
  }
}

TEST(Models, AreValidAndOfTheirPublishedSize) {
  for (const std::string_view name : model_names()) EXPECT_NO_THROW(validate(model_spec(name)));
  EXPECT_EQ(stored_bytes(model_spec("gpt-oss-120b")), int64_t{128} * 3 * 2880 * 90 * 17);
  EXPECT_EQ(model_moe_layers("gpt-oss-120b"), 36);
  EXPECT_THROW(model_spec("gpt-5"), Error);
}

}  // namespace
}  // namespace moe4
