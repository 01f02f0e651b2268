// Where weights come from and live: shards, maps, the masked layout and updates.
#include <algorithm>

#include "device/transfer.hpp"
#include "harness.hpp"
#include "layer/validation.hpp"
#include "moe4/error.hpp"

namespace moe4::conformance {
namespace {

void expect_ranks_sum_to_whole(const Target& target, const LayerSpec& spec,
                               const std::vector<LayerOptions>& ranks) {
  const LayerWeights weights = random_weights(spec);
  const Call call = Call::random(spec, 24);
  Table sum(24, spec.hidden);
  for (const LayerOptions& options : ranks) {
    Subject rank(target, weights, options);
    rank.expect_matches(call, "on one rank");
    std::ranges::transform(sum.values, rank.run(call).values, sum.values.begin(), std::plus{});
  }
  Subject whole(target, weights);
  EXPECT_TRUE(whole.close(sum, whole.expected(call))) << whole.label(call, "");
}

TEST_P(Conformance, TensorParallelRanksSumToTheWhole) {
  for (const Format format : kFormats) {
    LayerSpec spec = small_spec(format, 4, 2, 128, 224);
    spec.has_bias = true;
    expect_ranks_sum_to_whole(GetParam(), spec, {{.tp = {0, 3}}, {.tp = {1, 3}}, {.tp = {2, 3}}});
  }
}

TEST_P(Conformance, ExpertParallelRanksSumToTheWhole) {
  expect_ranks_sum_to_whole(GetParam(), small_spec(Format::mxfp4, 32, 4, 128, 64),
                            {{.ep = {0, 4}}, {.ep = {1, 4}}, {.ep = {2, 4}}, {.ep = {3, 4}}});
}

TEST_P(Conformance, MappedRanksSumToTheWhole) {
  expect_ranks_sum_to_whole(
      GetParam(), small_spec(Format::nvfp4),
      {{.expert_map = {2, -1, -1, 0, -1, 1, -1, -1}}, {.expert_map = {-1, 4, 0, -1, 3, -1, 1, 2}}});
}

TEST_P(Conformance, MovedWeightsAndWildMapEntries) {
  Subject subject(GetParam(), random_weights(small_spec(Format::mxfp4)));
  const Matrix& packed = subject.layer().experts().weights;
  const size_t bytes = packed.rows * packed.columns;
  const Memory moved = allocate(bytes + kAlignment, device());
  copy(moved.get() + kAlignment, device(), packed.data, device(), bytes);
  copy(packed.data, device(), std::vector<uint8_t>(bytes, 0xFF).data(), {}, bytes);
  const Table map(1, 8, {7, 8, -5, 0, 0x7FFFFFFF, 2, 2, 1});
  const auto map_tensor = Tensor::input(map, DType::i32, device());
  PackedExperts experts{packed, map_tensor.view()};
  experts.weights.data = moved.get() + kAlignment;

  const Call call = Call::random(subject.spec(), 20);
  Call mapped = call;
  for (double& id : mapped.ids.values) id = map.values[static_cast<size_t>(id)];
  for (const std::string& tactic : subject.tactics(call)) {
    const Table out = run(subject.layer().engine(), experts, call, {.tactic = tactic});
    EXPECT_TRUE(subject.close(out, subject.expected(mapped))) << subject.label(call, tactic);
  }
}

TEST_P(Conformance, MaskedLayout) {
  for (const Format format : kFormats) {
    LayerSpec spec = small_spec(format, 12, 2, 160, 96);
    spec.has_bias = true;
    Subject subject(GetParam(), random_weights(spec), {.ep = {1, 2}});
    for (const int rows : {2, 70}) {
      const auto all = static_cast<double>(rows);
      Call call{.x = Table::random(int64_t{6} * rows, spec.hidden, 1),
                .counts = {1, 6, {1, 0, all, -3, all + 1000, all / 2}},
                .id_type = kIntegerTypes[static_cast<size_t>(format)]};
      call.x.fill_row(1, NAN);
      EXPECT_TRUE(std::isnan(subject.expected(call)(rows, 0))) << "an unused row was written";
      subject.expect_matches(call, "in the masked layout");
    }
  }
}

TEST_P(Conformance, UpdateInPlace) {
  for (const Format format : kFormats) {
    LayerSpec spec = small_spec(format);
    spec.has_bias = true;
    const LayerWeights first = random_weights(spec, 1);
    const LayerWeights second = random_weights(spec, 2);
    const std::array ids{6, 1, 2};
    const auto mixed = edited(first, [&](int id, ExpertWeights& expert) {
      if (std::ranges::count(ids, id) != 0) expert = second.expert(id);
    });
    const Call call = Call::random(spec, 20);
    Subject subject(GetParam(), first);
    const Table before = subject.run(call);
    const void* address = subject.layer().experts().weights.data;

    subject.layer().update(second.expert, ids);
    EXPECT_TRUE(subject.run(call).same_bits(Subject(GetParam(), mixed).run(call)));
    subject.layer().update(first.expert, ids);
    EXPECT_TRUE(subject.run(call).same_bits(before));
    EXPECT_EQ(subject.layer().experts().weights.data, address);

    const auto damaged = edited(second, [](int id, ExpertWeights& expert) {
      if (id == 2) *expert.down.scales.at(3, 1) = std::byte{0xFF};
    });
    EXPECT_THROW(subject.layer().update(damaged.expert, ids), Error);
    EXPECT_TRUE(subject.run(call).same_bits(before)) << "a refused update changed the weights";
  }
}

/// A copy on `device`, one element past an aligned address and perhaps column-major.
Matrix relocated(const Matrix& matrix, Device device, bool by_columns, std::vector<Memory>& keep) {
  const Matrix source = by_columns ? matrix.transposed() : matrix;
  std::vector<std::byte> bytes(source.rows * source.columns * size_of(source.dtype));
  copy_dense(bytes.data(), source);
  const size_t offset = size_of(source.dtype);
  std::byte* data = keep.emplace_back(allocate(offset + bytes.size(), device)).get() + offset;
  copy(data, device, bytes.data(), {}, bytes.size());
  const Matrix result = Matrix::dense(data, source.dtype, source.rows, source.columns, device);
  return by_columns ? result.transposed() : result;
}

TEST_P(Conformance, WeightsFromAnyMemoryWithAnyStrides) {
  for (const Format format : kFormats) {
    LayerSpec spec = small_spec(format, 4, 2, 160, 192);
    spec.has_bias = true;
    const LayerWeights plain = random_weights(spec);
    const auto scattered = edited(plain, [home = device()](int id, ExpertWeights& expert) {
      auto keep = std::make_shared<std::vector<Memory>>();
      for (Fp4Matrix* matrix : {&expert.gate, &expert.up, &expert.down}) {
        for (Matrix* part : {&matrix->codes, &matrix->scales, &matrix->bias}) {
          *part = relocated(*part, id < 2 ? home : Device{}, id % 2 == 1, *keep);
        }
      }
      expert.owner = keep;
    });
    const Call call = Call::random(spec, 20);
    for (const Shard tp : {Shard{0, 1}, Shard{1, 2}}) {
      const Subject subject(GetParam(), scattered, {.tp = tp});
      EXPECT_TRUE(subject.run(call).same_bits(Subject(GetParam(), plain, {.tp = tp}).run(call)))
          << subject.label(call, "");
    }
  }
}

}  // namespace
}  // namespace moe4::conformance
