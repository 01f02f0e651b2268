#include "backends/reference/reference.hpp"

#include <array>

#include "device/transfer.hpp"
#include "format/blocks.hpp"
#include "layer/activation.hpp"
#include "layer/arena.hpp"

namespace moe4 {
namespace {

/// Rounds tokens, laid end to end, to FP4. `calibrated` is as calibrated_scale gives it.
void round_to_fp4(Format format, float calibrated, int width, std::vector<double>& tokens) {
  const int size = block_size(format);
  for (auto value = tokens.begin(); value != tokens.end();) {
    const std::vector<float> token(value, value + width);
    const float global_scale =
        calibrated > 0 ? calibrated
                       : global_scale_for(format, largest_magnitude(token.data(), width));
    for (int first = 0; first < width; first += size) {
      std::array<uint8_t, block_size(Format::mxfp4) / 2> pairs{};
      const uint8_t scale = quantize_block(format, &token[first], global_scale, pairs.data());
      const double step = double{decode_scale(format, scale)} * global_scale;
      for (int i = 0; i < size; ++i) *value++ = decode_e2m1(pairs[i / 2] >> i % 2 * 4 & 0xF) * step;
    }
  }
}

/// One matrix inside an expert's packed bytes: a plain copy of its parts.
struct StoredMatrix {
  int rows;
  int columns;
  int blocks;
  float* global_scale;
  float* input_scale;
  float* bias;
  uint8_t* codes;
  uint8_t* scales;

  StoredMatrix(Arena& arena, Format format, int rows, int columns)
      : rows(rows),
        columns(columns),
        blocks(columns / block_size(format)),
        global_scale(arena.take<float>(1)),
        input_scale(arena.take<float>(1)),
        bias(arena.take<float>(rows)),
        codes(arena.take<uint8_t>(size_t{1} * rows * columns / 2)),
        scales(arena.take<uint8_t>(size_t{1} * rows * blocks)) {}

  void store(const Fp4Matrix& source) const {
    *global_scale = source.global_scale;
    *input_scale = source.input_scale;
    for (int row = 0; row < rows; ++row) {
      bias[row] = source.bias.present() ? load_float(source.bias, 0, row) : 0;
    }
    copy_dense(codes, source.codes);
    copy_dense(scales, source.scales);
  }

  /// outputs[n] = this * inputs[n] + bias, for each of the inputs laid end to end.
  [[nodiscard]] std::vector<double> apply(Format format, const std::vector<double>& inputs) const {
    const size_t count = inputs.size() / columns;
    std::vector<double> outputs(count * rows);
    std::vector<double> weights(columns);
    for (int row = 0; row < rows; ++row) {
      dequantize_row(format, row, weights.data());
      for (size_t n = 0; n < count; ++n) {
        outputs[n * rows + row] = dot(weights.data(), &inputs[n * columns]) + bias[row];
      }
    }
    return outputs;
  }

 private:
  void dequantize_row(Format format, int64_t row, double* weights) const {
    static const auto values = [] {
      std::array<double, 16> table{};
      for (uint32_t code = 0; code < table.size(); ++code) table[code] = decode_e2m1(code);
      return table;
    }();
    const uint8_t* pair = codes + row * columns / 2;
    for (int block = 0; block < blocks; ++block) {
      const double scale =
          double{decode_scale(format, scales[row * blocks + block])} * *global_scale;
      for (int i = 0; i < block_size(format); i += 2, ++pair) {
        *weights++ = values[*pair & 0xF] * scale;
        *weights++ = values[*pair >> 4] * scale;
      }
    }
  }

  [[nodiscard]] double dot(const double* a, const double* b) const {
    double sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(16)
    for (int i = 0; i < columns; ++i) sum += a[i] * b[i];
    return sum;
  }
};

struct StoredExpert {
  Arena arena;
  StoredMatrix gate;
  StoredMatrix up;
  StoredMatrix down;

  StoredExpert(const LayerSpec& spec, const std::byte* bytes)
      : arena(const_cast<std::byte*>(bytes), kAlignment),
        gate(arena, spec.format, spec.activation.gated() ? spec.intermediate : 0, spec.hidden),
        up(arena, spec.format, spec.intermediate, spec.hidden),
        down(arena, spec.format, spec.hidden, spec.intermediate) {}

  [[nodiscard]] std::vector<double> apply(const Problem& problem,
                                          std::vector<double> inputs) const {
    const LayerSpec& spec = problem.spec;
    const bool fp4 = problem.activations == Precision::fp4;
    const auto calibrated = [&](const StoredMatrix& matrix) {
      return matrix.rows != 0 ? calibrated_scale(spec.format, *matrix.input_scale) : 0;
    };
    // Gate and up share one rounded input, and the larger scale clips less.
    if (fp4)
      round_to_fp4(spec.format, std::max(calibrated(gate), calibrated(up)), spec.hidden, inputs);
    const std::vector<double> gates = gate.apply(spec.format, inputs);
    std::vector<double> hidden = up.apply(spec.format, inputs);
    for (size_t i = 0; i < hidden.size(); ++i) {
      hidden[i] = activate(spec.activation, gates.empty() ? 0 : gates[i], hidden[i]);
    }
    if (fp4) round_to_fp4(spec.format, calibrated(down), spec.intermediate, hidden);
    return down.apply(spec.format, hidden);
  }
};

struct Slot {
  int token;
  double weight;
};

/// Adds one expert's weighted outputs to the sums of the tokens that chose it.
void add_expert(const Problem& problem, const StoredExpert& expert, std::span<const Slot> slots,
                const Matrix& x, double* sums) {
  const LayerSpec& spec = problem.spec;
  std::vector<double> inputs;
  for (const Slot& slot : slots) {
    for (int i = 0; i < spec.hidden; ++i) {
      inputs.push_back(load_float(x, slot.token, i) * (spec.weights_on_input ? slot.weight : 1));
    }
  }
  const std::vector<double> outputs = expert.apply(problem, std::move(inputs));
  const double* output = outputs.data();
  for (const Slot& slot : slots) {
    double* sum = sums + int64_t{slot.token} * spec.hidden;
    for (int i = 0; i < spec.hidden; ++i) {
      sum[i] += *output++ * (spec.weights_on_input ? 1 : slot.weight);
    }
  }
}

void compute_logits(const LayerSpec& spec, const RoutingJob& job, int token, float* logits) {
  const PackedRouter& router = job.router;
  std::vector<double> input(job.input.input.columns);
  double squares = 0;
  for (size_t i = 0; i < input.size(); ++i) {
    input[i] = load_float(job.input.input, token, static_cast<int64_t>(i));
    squares += input[i] * input[i];
  }
  const double epsilon = spec.routing.rms_epsilon;
  const double rms =
      epsilon > 0 ? std::sqrt(squares / static_cast<double>(input.size()) + epsilon) : 1;
  for (int e = 0; e < spec.experts; ++e) {
    double sum = 0;
    for (int64_t plane = 0; plane < router.planes; ++plane) {
      const uint16_t* row = router.weight + (plane * spec.experts + e) * router.padded_width;
      for (size_t i = 0; i < input.size(); ++i) sum += input[i] * decode_bf16(row[i]);
    }
    const double bias = router.logit_bias != nullptr ? router.logit_bias[e] : 0;
    logits[e] = static_cast<float>(sum / rms + bias);
  }
}

class ReferenceBackend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "reference"; }

  [[nodiscard]] std::optional<std::string> refusal(const Problem& problem) const override {
    if (problem.device.device.kind != DeviceKind::cpu) return "runs only on the CPU";
    if (problem.activations == Precision::fp8) return "has no fp8 activations";
    return std::nullopt;
  }

  [[nodiscard]] size_t expert_bytes(const Problem& problem) const override {
    return StoredExpert(problem.spec, nullptr).arena.bytes();
  }

  void pack(const Problem& problem, const ExpertSource& source, std::span<const int> rows,
            std::byte* packed, Stream /*stream*/) const override {
    for (const int row : rows) {
      const ExpertWeights weights = source(row);
      const StoredExpert expert(problem.spec, packed + row * expert_bytes(problem));
      if (problem.spec.activation.gated()) expert.gate.store(weights.gate);
      expert.up.store(weights.up);
      expert.down.store(weights.down);
    }
  }

  [[nodiscard]] std::vector<Tactic> tactics(const Problem& /*problem*/) const override {
    return {{.name = "float64"}};
  }

  [[nodiscard]] size_t scratch_bytes(const Problem& problem, int64_t tokens) const override {
    Arena arena;
    arena.take<double>(tokens * problem.spec.hidden);
    return arena.bytes();
  }

  void run(const Problem& problem, const Tactic& /*tactic*/, const Job& job) const override {
    const LayerSpec& spec = problem.spec;
    const Slots& slots = job.slots;
    std::vector<std::vector<Slot>> slots_of(slots.local_experts);
    for (int token = 0; token < slots.tokens; ++token) {
      for (int choice = 0; choice < slots.top_k; ++choice) {
        const int expert = slots.expert(token, choice);
        if (expert != Slots::kNone)
          slots_of[expert].push_back({token, slots.weight(token, choice)});
      }
    }

    const size_t count = size_t{1} * slots.tokens * spec.hidden;
    auto* sums = Arena(job.scratch).take<double>(count);
    std::fill_n(sums, count, 0.0);
    constexpr size_t kSlotsAtOnce = 32;  // Their inputs stay in the cache.
    for (size_t row = 0; row < slots_of.size(); ++row) {
      const StoredExpert expert(spec, job.packed + row * expert_bytes(problem));
      for (std::span<const Slot> rest = slots_of[row]; !rest.empty();) {
        const size_t taken = std::min(kSlotsAtOnce, rest.size());
        add_expert(problem, expert, rest.first(taken), job.x, sums);
        rest = rest.subspan(taken);
      }
    }

    for (int token = 0; token < slots.tokens; ++token, sums += spec.hidden) {
      if (slots.masked() && slots.expert(token, 0) == Slots::kNone) continue;
      for (int i = 0; i < spec.hidden; ++i) {
        store_float(job.out, token, i, static_cast<float>(sums[i]));
      }
    }
  }

  void route(const Problem& problem, const RoutingJob& job) const override {
    for (int token = 0; token < job.tokens; ++token) {
      if (job.input.input.present()) {
        compute_logits(problem.spec, job, token,
                       job.logits + int64_t{token} * problem.spec.experts);
      }
      route_token(problem.spec, job, token);
    }
  }
};

}  // namespace

const Backend& reference_backend() {
  static const ReferenceBackend backend;
  return backend;
}

}  // namespace moe4
