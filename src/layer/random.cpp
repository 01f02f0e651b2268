#include "moe4/random.hpp"

#include <cmath>
#include <deque>
#include <vector>

#include "format/numbers.hpp"

namespace moe4 {
namespace {

/// Draws matrices and owns their bytes. SplitMix64 is much faster than <random>'s engines, and
/// gives the same layer with every standard library.
class Generator {
 public:
  Generator(uint64_t seed, uint64_t stream) : state_(seed) { state_ = next() + (stream << 40); }

  /// BF16 values, uniform with this standard deviation.
  Matrix floats(int64_t rows, int64_t columns, float deviation) {
    auto* values = reinterpret_cast<uint16_t*>(words(rows * columns * 2).data());
    for (int64_t i = 0; i < rows * columns; ++i) {
      const float unit = static_cast<float>(values[i]) / 32768 - 1;
      values[i] = encode_bf16(unit * deviation * std::sqrt(3.0F));
    }
    return Matrix::dense(values, DType::bf16, rows, columns);
  }

  Fp4Matrix matrix(const LayerSpec& spec, int64_t rows, int64_t columns) {
    constexpr float kCodeDeviation = 2.9F;
    const float scale = 1 / (kCodeDeviation * std::sqrt(static_cast<float>(columns)));
    const int64_t blocks = columns / block_size(spec.format);
    std::vector<uint64_t>& scales = words(rows * blocks);
    Fp4Matrix result{
        .codes = Matrix::dense(words(rows * columns / 2).data(), DType::u8, rows, columns / 2),
        .scales = Matrix::dense(scales.data(), DType::u8, rows, blocks)};
    constexpr uint64_t kEachByte = 0x0101010101010101;
    if (spec.format == Format::mxfp4) {  // Four octaves.
      const uint64_t lowest = 127 + std::lround(std::log2(scale)) - 2;
      for (uint64_t& word : scales) word = (word & 3 * kEachByte) + lowest * kEachByte;
    } else {  // From 64 to 240.
      for (uint64_t& word : scales) word = (word & 15 * kEachByte) + encode_e4m3(64) * kEachByte;
      result.global_scale = scale / 150 * (0.75F + static_cast<float>(next() % 1024) / 2048);
    }
    if (spec.has_bias) result.bias = floats(1, rows, 0.25F);
    return result;
  }

 private:
  uint64_t next() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }

  std::vector<uint64_t>& words(int64_t bytes) {
    std::vector<uint64_t>& buffer = buffers_.emplace_back(ceil_div(bytes, 8));
    for (uint64_t& word : buffer) word = next();
    return buffer;
  }

  uint64_t state_;
  std::deque<std::vector<uint64_t>> buffers_;
};

}  // namespace

LayerWeights random_weights(const LayerSpec& spec, uint64_t seed) {
  validate(spec);
  const auto expert = [spec, seed](int id) {
    auto generator = std::make_shared<Generator>(seed, id + 1);
    ExpertWeights weights{.up = generator->matrix(spec, spec.intermediate, spec.hidden),
                          .down = generator->matrix(spec, spec.hidden, spec.intermediate),
                          .owner = generator};
    if (spec.activation.gated()) {
      weights.gate = generator->matrix(spec, spec.intermediate, spec.hidden);
    }
    return weights;
  };
  auto generator = std::make_shared<Generator>(seed, 0);
  const float deviation = 1 / std::sqrt(static_cast<float>(spec.hidden));
  RouterWeights router{.weight = generator->floats(spec.experts, spec.hidden, deviation),
                       .owner = generator};
  if (spec.routing.scoring == Scoring::softmax) {
    if (spec.has_bias) router.logit_bias = generator->floats(1, spec.experts, 0.1F);
  } else if (!spec.weights_on_input) {
    router.selection_bias = generator->floats(1, spec.experts, 0.01F);
  }
  return {spec, expert, router};
}

}  // namespace moe4
