#include <algorithm>
#include <mutex>

#include "cli/subject.hpp"
#include "device/transfer.hpp"
#include "format/numbers.hpp"
#include "layer/parallel.hpp"
#include "layer/sharding.hpp"

#include "tuning/workload.hpp"

namespace moe4::cli {
namespace {

/// The reference is slow, so a batch repeats this many distinct tokens. Every row is compared.
constexpr int64_t kDistinctTokens = 37;

/// Matrices that live as long as this does.
class Buffers {
 public:
  Matrix make(DType dtype, int64_t rows, int64_t columns, Device device = {}) {
    const Memory& memory = keep_.emplace_back(allocate(rows * columns * size_of(dtype), device));
    return Matrix::dense(memory.get(), dtype, rows, columns, device);
  }

  Matrix random(int64_t columns) { return random_tokens(kDistinctTokens, columns, keep_); }
  Matrix download(const Matrix& matrix) { return on_host(matrix, keep_, nullptr); }

  /// A dense host matrix's rows, over and over.
  Matrix repeat(const Matrix& pattern, int64_t rows, Device device) {
    if (!pattern.present()) return pattern;
    const Matrix result = make(pattern.dtype, rows, pattern.columns, device);
    for (int64_t first = 0; first < rows; first += pattern.rows) {
      const int64_t count = std::min(pattern.rows, rows - first);
      copy(result.at(first, 0), device, pattern.data, {},
           count * pattern.columns * size_of(pattern.dtype));
    }
    return result;
  }

 private:
  std::vector<Memory> keep_;
};

Engine reference_engine(const LayerSpec& spec) {
  return {spec, 1, describe({}), {.backend = "reference"}};
}

RouterInput random_router_input(const LayerWeights& weights, Buffers& buffers) {
  RouterInput input;
  if (weights.router.weight.present()) {
    input.input = buffers.random(weights.router.weight.columns);
  } else {
    input.logits = buffers.random(weights.spec.experts);
  }
  if (weights.router.token_experts.present()) {
    input.token_ids = buffers.make(DType::i64, kDistinctTokens, 1);
    for (int64_t token = 0; token < kDistinctTokens; ++token) {
      static_cast<int64_t*>(input.token_ids.data)[token] =
          token * 7919 % weights.router.token_experts.rows;
    }
  }
  return input;
}

/// Routes the distinct tokens on a device, and returns the ids and weights in host memory.
Batch route(const Router& router, Device device, const RouterInput& input, int top_k,
            Buffers& buffers) {
  const auto upload = [&](const Matrix& part) {
    return buffers.repeat(part, kDistinctTokens, device);
  };
  const Matrix ids = buffers.make(DType::i32, kDistinctTokens, top_k, device);
  const Matrix weights = buffers.make(DType::f32, kDistinctTokens, top_k, device);
  router.route({upload(input.input), upload(input.logits), upload(input.token_ids)}, ids, weights);
  return {.ids = buffers.download(ids), .weights = buffers.download(weights)};
}

int count_routed_alike(const Batch& actual, const Batch& expected) {
  const auto choices = [](const Batch& batch, int64_t token) {
    std::map<int32_t, float> weights;
    for (int64_t choice = 0; choice < batch.ids.columns; ++choice) {
      weights[*reinterpret_cast<const int32_t*>(batch.ids.at(token, choice))] +=
          *reinterpret_cast<const float*>(batch.weights.at(token, choice));
    }
    return weights;
  };
  int alike = 0;
  for (int64_t token = 0; token < kDistinctTokens; ++token) {
    alike += static_cast<int>(
        std::ranges::equal(choices(actual, token), choices(expected, token), [](auto a, auto b) {
          return a.first == b.first && std::abs(a.second - b.second) <= 1e-3F * std::abs(b.second);
        }));
  }
  return alike;
}

/// The reference's result for this rank. It holds one expert for each thread, never the layer.
Matrix reference_result(const Subject& subject, const LayerOptions& options, const Batch& batch,
                        Buffers& buffers) {
  const LayerSpec& spec = subject.weights.spec;
  const Engine engine = reference_engine(subject.layer.engine().spec());
  const int64_t count = kDistinctTokens * spec.hidden;
  const Matrix x = buffers.make(DType::f32, kDistinctTokens, spec.hidden);
  for (int64_t i = 0; i < count; ++i) {
    static_cast<float*>(x.data)[i] = decode_bf16(static_cast<const uint16_t*>(batch.x.data)[i]);
  }
  const std::span ids(static_cast<const int32_t*>(batch.ids.data), kDistinctTokens * spec.top_k);
  const std::vector<int32_t> local_index = local_indices(spec, options);
  const Matrix result = buffers.make(DType::f32, kDistinctTokens, spec.hidden);
  const std::span sums(static_cast<float*>(result.data), count);
  std::ranges::fill(sums, 0.0F);
  std::mutex mutex;
  parallel_load(spec.experts, loader_threads(spec.experts), [&](size_t index, size_t /*thread*/) {
    const int id = static_cast<int>(index);
    if (local_index[id] < 0 || std::ranges::count(ids, id) == 0) return;
    Buffers own;
    const Matrix packed = own.make(DType::u8, 1, static_cast<int64_t>(engine.expert_bytes()));
    const Matrix out = own.make(DType::f32, kDistinctTokens, spec.hidden);
    ExpertWeights expert = shard_expert(spec, options.tp, subject.weights.expert(id));
    engine.pack([&](int /*row*/) { return expert; }, std::array{0}, packed);
    engine.run({.weights = packed, .first_expert = id},
               {.x = x, .ids = batch.ids, .weights = batch.weights, .out = out});
    const std::scoped_lock lock(mutex);
    std::transform(sums.begin(), sums.end(), static_cast<float*>(out.data), sums.begin(),
                   std::plus{});
  });
  return result;
}

Errors measure(const Layer& layer, const Batch& batch, const std::string& tactic,
               const Matrix& expected) {
  const Matrix& out = batch.out;
  platform(out.device.kind)
      .fill(out.data, 0xFF, out.rows * out.columns * 2, out.device.index, nullptr);
  layer.forward(batch, {.tactic = tactic});
  Buffers buffers;
  const Matrix actual = buffers.download(out);
  Comparison comparison;
  for (int64_t first = 0; first < out.rows; first += kDistinctTokens) {
    comparison.add(actual.slice_rows(first, std::min(kDistinctTokens, out.rows - first)), expected);
  }
  return comparison.errors();
}

}  // namespace

Json check(const Arguments& arguments) {
  Subject subject = load_subject(arguments);
  const Layer& layer = subject.layer;
  const LayerSpec& spec = layer.spec();
  const Device device = layer.engine().device();
  std::vector<int64_t> sizes = arguments.tokens;
  if (sizes.empty()) {
    sizes = {1, 7, 37, 129};
    if (device.kind == DeviceKind::cuda) sizes.insert(sizes.end(), {1001, 4096});
  }

  Buffers buffers;
  const RouterInput input = random_router_input(subject.weights, buffers);
  const Router reference_router(reference_engine(spec), subject.weights.router);
  Batch pattern = route(reference_router, {}, input, spec.top_k, buffers);
  pattern.x = buffers.random(spec.hidden);
  const int alike =
      count_routed_alike(route(layer.router(), device, input, spec.top_k, buffers), pattern);
  bool ok = alike >= kDistinctTokens - 1;  // A near-tie may fall either way.
  arguments.say("router: {} of {} tokens get the reference's experts and weights", alike,
                kDistinctTokens);

  const Matrix expected = reference_result(subject, arguments.options, pattern, buffers);
  const Errors bounds = error_bounds(arguments.options.engine.activations);
  arguments.say("experts: relative L2 error against float64, at most {:g}% and {:g}%",
                100 * bounds.batch, 100 * bounds.token);
  arguments.say("{:>7} {:>8} {:>12}  {:6} {}", "tokens", "batch", "worst token", "", "tactic");
  subject.report["router"] = {{"tokens", kDistinctTokens}, {"alike", alike}};
  subject.report["bounds"] = {{"batch_error", bounds.batch}, {"token_error", bounds.token}};
  for (const int64_t tokens : sizes) {
    Buffers own;
    const Batch batch{.x = own.repeat(pattern.x, tokens, device),
                      .ids = own.repeat(pattern.ids, tokens, device),
                      .weights = own.repeat(pattern.weights, tokens, device),
                      .out = own.make(DType::bf16, tokens, spec.hidden, device)};
    for (const std::string& tactic : wanted_tactics(arguments, layer.engine(), tokens)) {
      const Errors errors = measure(layer, batch, tactic, expected);
      const bool passed = errors.within(bounds);
      ok = ok && passed;
      arguments.say("{:7} {:7.3f}% {:11.3f}%  {:6} {}", tokens, 100 * errors.batch,
                    100 * errors.token, passed ? "ok" : "WRONG", tactic);
      subject.report["results"].push_back({{"tokens", tokens},
                                           {"tactic", tactic},
                                           {"batch_error", errors.batch},
                                           {"token_error", errors.token},
                                           {"ok", passed}});
    }
  }
  arguments.say("\n{}", ok ? "The check passed." : "The check FAILED.");
  subject.report["ok"] = ok;
  return subject.report;
}

}  // namespace moe4::cli
