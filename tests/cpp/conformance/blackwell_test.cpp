// The blackwell backend, step by step. Rounding flips FP4 codes, so its end results have a loose
// bound; here each step is held tightly to what the step before it left in the scratch.
#ifdef MOE4_WITH_CUDA

#include <gmock/gmock.h>

#include "backends/cuda/blackwell/layout.hpp"
#include "backends/cuda/blackwell/self_check.hpp"
#include "backends/reference/reference.hpp"
#include "format/blocks.hpp"
#include "harness.hpp"
#include "layer/activation.hpp"
#include "layer/engine_state.hpp"
#include "moe4/error.hpp"

namespace moe4::conformance {
namespace {

using namespace cuda::blackwell;

/// Half a BF16 step, relative to the value.
constexpr double kBf16Rounding = 0x1p-8;
/// What FP32 arithmetic may lose, relative to the sum of its terms' magnitudes.
constexpr double kFp32Slack = 0x1p-18;

/// One slot's row of one product, in a host copy of the scratch.
struct ProductRow {
  Format format;
  const ProductScratch& scratch;
  const WeightLayout& layout;
  SlotRow slot;
  DType sum_type;

  [[nodiscard]] const uint8_t* codes() const {
    return scratch.codes + layout.row.code_offset(slot.row);
  }
  [[nodiscard]] uint8_t scale(int block) const {
    return scratch.scales[layout.row.scale_offset(slot.scale_row, block)];
  }
  [[nodiscard]] double sum(int output) const {
    return load_float(Matrix::dense(scratch.sums, sum_type, slot.row + 1, layout.rows), slot.row,
                      output);
  }

  /// `first` is where the matrix starts among the product's outputs.
  [[nodiscard]] double result(const Fp4Matrix& matrix, int first, int row) const {
    return sum(first + row) * matrix.global_scale * slot.global_scale +
           load_float(matrix.bias, 0, row);
  }

  /// How many blocks, padding included, are not what the host's quantiser makes of `values`.
  [[nodiscard]] int blocks_unlike(std::vector<float> values, float input_scale) const {
    const float calibrated = calibrated_scale(format, input_scale);
    const float peak = largest_magnitude(values.data(), std::ssize(values));
    const float global_scale = calibrated > 0 ? calibrated : global_scale_for(format, peak);
    EXPECT_NEAR(slot.global_scale, global_scale, global_scale * kFp32Slack);
    values.resize(layout.row.padded_columns);
    const int64_t size = block_size(format);
    int unlike = 0;
    for (int block = 0; block < layout.row.blocks; ++block) {
      std::vector<uint8_t> pairs(size / 2);
      const uint8_t bits =
          quantize_block(format, &values[block * size], global_scale, pairs.data());
      unlike += bits != scale(block) ||
                !std::equal(pairs.begin(), pairs.end(), codes() + block * size / 2);
    }
    return unlike;
  }

  /// How many sums are not the stored row times the checkpoint's matrix, rounded to their type.
  [[nodiscard]] int wrong_sums(const Fp4Matrix& matrix, int first) const {
    const double rounding = sum_type == DType::bf16 ? kBf16Rounding : 0;
    int wrong = 0;
    for (int row = 0; row < matrix.codes.rows; ++row) {
      double exact = 0;
      double magnitudes = 0;
      for (int i = 0; i < layout.row.columns; ++i) {
        const int block = i / block_size(format);
        const double term = double{decode_e2m1(codes()[i / 2] >> i % 2 * 4 & 0xF)} *
                            decode_scale(format, scale(block)) *
                            decode_e2m1(load_code(matrix, row, i)) *
                            decode_scale(format, read_element<uint8_t>(matrix.scales, row, block));
        exact += term;
        magnitudes += std::abs(term);
      }
      wrong += !(std::abs(sum(first + row) - exact) <=
                 std::abs(exact) * rounding + magnitudes * kFp32Slack);
    }
    return wrong;
  }
};

void expect_each_step_right(const Target& target, Format format) {
  LayerSpec spec = small_spec(format, 5, 2, 160, 96);
  spec.activation = kGptOssActivation;
  spec.has_bias = true;
  const auto weights = edited(random_weights(spec), [](int id, ExpertWeights& expert) {
    if (id % 2 == 0) return;
    expert.gate.input_scale = 1 / 900.0F;
    expert.up.input_scale = 1 / 700.0F;
    expert.down.input_scale = 1 / 300.0F;
  });
  constexpr int kTokens = 135;
  Call call = Call::random(spec, kTokens);
  for (int token = 0; token < kTokens; ++token) {  // Expert 2 gets none, and 3 over an atom's rows.
    call.ids(token, 0) = std::array{0, 4, -1, 1}[token % 4];
    call.ids(token, 1) = 3;
  }
  call.x = call.x.rounded_to(call.dtype);

  const Subject subject(target, weights);
  const Engine& engine = subject.layer().engine();
  const size_t bytes = engine.scratch_bytes(kTokens);
  const DirtyScratch on_device(bytes, engine.device());
  const Table out = run(engine, subject.layer().experts(), call, {.scratch = on_device.bytes()});
  // The same alignment on both sides puts the arrays at the same offsets.
  ASSERT_EQ(reinterpret_cast<uintptr_t>(on_device.bytes().data()) % 256, 0);
  std::vector<std::byte> on_host(bytes + 256);
  auto* start = Arena(on_host.data()).take<std::byte>(bytes);
  copy(start, {}, on_device.bytes().data(), engine.device(), bytes);
  const CallScratch scratch(engine.state().problem, kTokens, start);
  const ExpertLayout layout(spec);

  int unlike_tokens = 0;
  int unlike_activated = 0;
  int wrong_sums = 0;
  Table combined(kTokens, spec.hidden);
  Table magnitudes = combined;
  for (int slot = 0; slot < kTokens * spec.top_k; ++slot) {
    const int token = slot / spec.top_k;
    const ProductRow up{format, scratch.up, layout.up, scratch.up.slot_rows[slot], DType::f32};
    const ProductRow down{format, scratch.down, layout.down, scratch.down.slot_rows[slot],
                          DType::bf16};
    ASSERT_EQ(up.slot.expert, call.ids.values[slot]);
    ASSERT_EQ(down.slot.expert, up.slot.expert);
    if (up.slot.expert == Slots::kNone) continue;
    const ExpertWeights expert = weights.expert(up.slot.expert);

    const std::vector<double> x = call.x.slice(token, 1).values;
    unlike_tokens += up.blocks_unlike({x.begin(), x.end()}, expert.up.input_scale);
    wrong_sums += up.wrong_sums(expert.gate, 0) + up.wrong_sums(expert.up, spec.intermediate);
    std::vector<float> activated(spec.intermediate);
    for (int i = 0; i < spec.intermediate; ++i) {
      activated[i] = static_cast<float>(activate(spec.activation, up.result(expert.gate, 0, i),
                                                 up.result(expert.up, spec.intermediate, i)));
    }
    unlike_activated += down.blocks_unlike(activated, expert.down.input_scale);
    wrong_sums += down.wrong_sums(expert.down, 0);
    for (int i = 0; i < spec.hidden; ++i) {
      const double term = call.weights.values[slot] * down.result(expert.down, 0, i);
      combined(token, i) += term;
      magnitudes(token, i) += std::abs(term) + std::abs(load_float(expert.down.bias, 0, i));
    }
  }
  int wrong_outputs = 0;
  for (size_t i = 0; i < out.values.size(); ++i) {
    wrong_outputs +=
        !(std::abs(out.values[i] - combined.values[i]) <=
          std::abs(combined.values[i]) * kBf16Rounding + magnitudes.values[i] * kFp32Slack);
  }
  EXPECT_EQ(unlike_tokens, 0);
  EXPECT_EQ(wrong_sums, 0);
  // An FP32 activation is within 1e-6 of the float64 one, so about 0.1 of the 23,000 codes flip.
  EXPECT_LE(unlike_activated, 2);
  EXPECT_EQ(wrong_outputs, 0);
}

TEST_P(Conformance, EachFp4StepIsExact) {
  if (GetParam().engine.backend != "blackwell") return;
  for (const Format format : kFormats) {
    SCOPED_TRACE(to_string(format));
    expect_each_step_right(GetParam(), format);
  }
}

TEST_P(Conformance, Fp4SelfCheckPasses) {
  if (GetParam().engine.backend != "blackwell") return;
  const Backend& backend = **std::ranges::find(all_backends(), "blackwell", &Backend::name);
  for (const Format format : kFormats) {
    const Errors errors = self_check(backend, format, GetParam().device, nullptr);
    RecordProperty(std::string(to_string(format)), std::to_string(errors.batch));
    EXPECT_GT(errors.batch, 0) << "the reference was compared with itself";
  }
}

/// The reference, except that one expert's first two down scales change places in each row.
class MisplacedScales final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "faulty"; }
  [[nodiscard]] std::optional<std::string> refusal(const Problem& problem) const override {
    return right_.refusal(problem);
  }
  [[nodiscard]] size_t expert_bytes(const Problem& problem) const override {
    return right_.expert_bytes(problem);
  }
  void pack(const Problem& problem, const ExpertSource& source, std::span<const int> rows,
            std::byte* packed, Stream stream) const override {
    const auto misplaced = edited({.expert = source}, [](int id, ExpertWeights& expert) {
      const Matrix& scales = expert.down.scales;
      for (int row = 0; id == 0 && row < scales.rows; ++row) {
        std::swap(*scales.at(row, 0), *scales.at(row, 1));
      }
    });
    right_.pack(problem, misplaced.expert, rows, packed, stream);
  }
  [[nodiscard]] std::vector<Tactic> tactics(const Problem& problem) const override {
    return right_.tactics(problem);
  }
  [[nodiscard]] size_t scratch_bytes(const Problem& problem, int64_t tokens) const override {
    return right_.scratch_bytes(problem, tokens);
  }
  void run(const Problem& problem, const Tactic& tactic, const Job& job) const override {
    right_.run(problem, tactic, job);
  }
  void route(const Problem& problem, const RoutingJob& job) const override {
    right_.route(problem, job);
  }

 private:
  const Backend& right_ = reference_backend();
};

TEST(Blackwell, SelfCheckRefusesMisplacedScales) {
  for (const Format format : kFormats) {
    EXPECT_EQ(self_check(reference_backend(), format, describe({}), nullptr).batch, 0);
    EXPECT_THAT([&] { self_check(MisplacedScales(), format, describe({}), nullptr); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("self-check")));
  }
}

}  // namespace
}  // namespace moe4::conformance

#endif
