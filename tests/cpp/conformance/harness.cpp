#include "harness.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "backends/backend.hpp"
#include "device/transfer.hpp"
#include "layer/validation.hpp"
#include "moe4/error.hpp"

namespace moe4::conformance {
namespace {

constexpr size_t kScratchGuard = 256;

/// Relative L2 errors.
struct Bounds {
  double batch;
  double token;
  /// With fewer live values than this, rounding errors do not average out to a batch's.
  int64_t least_batch;
};

/// FP4 activations are held to a reference that rounds them too; the others to the exact one. The
/// lossy precisions promise nothing of one token, so its bound only catches a wrong one.
Bounds bounds_of(Precision activations, Format format) {
  if (activations == Precision::bf16) return {0.005, 0.01, 1024};
  if (activations == Precision::fp4) return {0.04, 0.25, 16384};
  return {format == Format::mxfp4 ? 0.05 : 0.065, 0.25, 16384};
}

std::vector<Target> targets_of(const Backend& backend) {
  Problem problem{.spec = small_spec(Format::mxfp4), .local_experts = 1, .device = describe({})};
  const std::string name(backend.name());
  try {
    if (backend.refusal(problem)) problem.device = describe({DeviceKind::cuda, 0});
  } catch (const Error& error) {
    return {{.name = name, .obstacle = error.what()}};
  }
  std::vector<Target> targets;
  std::optional<std::string> refusal;
  for (const Precision precision : {Precision::fp4, Precision::fp8, Precision::bf16}) {
    problem.activations = precision;
    refusal = backend.refusal(problem);
    if (refusal) continue;
    targets.insert(
        targets.begin(),
        {fmt::format("{}_{}", name, to_string(precision)), {precision, name}, problem.device});
  }
  if (targets.empty()) return {{.name = name, .obstacle = refusal.value_or("")}};
  if (name == "sm80") {  // As on a small SM 8.6 or 12.0.
    Target& small = targets.emplace_back(Target(targets.front()));
    small.name = "sm80_small";
    small.device.shared_memory = size_t{99} << 10;
    small.device.multiprocessors = 7;
  }
  return targets;
}

std::vector<Target> all_targets() {
  std::vector<Target> targets;
  for (const Backend* backend : all_backends()) {
    std::ranges::move(targets_of(*backend), std::back_inserter(targets));
  }
  return targets;
}

template <class T>
size_t hash_of(const std::vector<T>& values) {
  return std::hash<std::string_view>{}(
      {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
}

/// Equal only for layers that give equal results.
std::string fingerprint(const LayerWeights& weights, const LayerOptions& options) {
  std::vector<size_t> parts;
  for (int id = 0; id < weights.spec.experts; ++id) {
    const ExpertWeights expert = weights.expert(id);
    for (const Fp4Matrix& matrix : {expert.gate, expert.up, expert.down}) {
      parts.push_back(hash_of(std::vector{matrix.global_scale, matrix.input_scale}));
      for (const Matrix& part : {matrix.codes, matrix.scales, matrix.bias}) {
        std::vector<Memory> keep;
        std::vector<char> bytes(part.rows * part.columns * size_of(part.dtype));
        copy_dense(bytes.data(), on_host(part, keep, nullptr));
        parts.push_back(hash_of(bytes));
      }
    }
  }
  const Activation& activation = weights.spec.activation;
  return fmt::format("{} {} {} {} {} {}/{} {}/{} {}", summary(weights.spec), activation.alpha,
                     activation.beta, activation.limit, hash_of(parts), options.tp.rank,
                     options.tp.size, options.ep.rank, options.ep.size,
                     hash_of(options.expert_map));
}

LayerOptions on_target(const Target& target, LayerOptions options) {
  options.engine.backend = target.engine.backend;
  options.engine.activations = target.engine.activations;
  // No backend may count on the memory that it packs into being zero.
  options.allocator = [](size_t bytes, Device device) {
    Memory memory = allocate(bytes, device);
    copy(memory.get(), device, std::vector<uint8_t>(bytes, 0xFF).data(), {}, bytes);
    return memory;
  };
  return options;
}

}  // namespace

void PrintTo(const Target& target, std::ostream* stream) { *stream << target.name; }

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(all_targets()),
                         testing::PrintToStringParamName());

void Conformance::SetUp() {
  if (!GetParam().obstacle.empty()) GTEST_SKIP() << GetParam().obstacle;
}

std::span<const DType> Conformance::token_types() { return moe4::token_types(device()); }

LayerSpec small_spec(Format format, int experts, int top_k, int hidden, int intermediate) {
  return {format, experts, top_k, hidden, intermediate};
}

std::string summary(const LayerSpec& spec) {
  return fmt::format("{} E={} k={} H={} I={} {}{}{}", to_string(spec.format), spec.experts,
                     spec.top_k, spec.hidden, spec.intermediate, to_string(spec.activation.kind),
                     spec.has_bias ? " bias" : "", spec.weights_on_input ? " on_input" : "");
}

LayerWeights edited(LayerWeights weights, const std::function<void(int, ExpertWeights&)>& edit) {
  weights.expert = [source = weights.expert, edit](int id) {
    ExpertWeights expert = source(id);
    edit(id, expert);
    return expert;
  };
  return weights;
}

void fill(const Matrix& bytes, const std::function<int(int64_t, int64_t)>& value) {
  for (int64_t row = 0; row < bytes.rows; ++row) {
    for (int64_t column = 0; column < bytes.columns; ++column) {
      *bytes.at(row, column) = static_cast<std::byte>(value(row, column));
    }
  }
}

Call Call::random(const LayerSpec& spec, int64_t tokens, uint64_t seed) {
  Call call{Table::random(tokens, spec.hidden, seed), {tokens, spec.top_k}, {tokens, spec.top_k}};
  std::mt19937_64 generator(seed);
  std::vector<int> experts(spec.experts);
  std::iota(experts.begin(), experts.end(), 0);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int choice = 0; choice < spec.top_k; ++choice) {
      std::swap(experts[choice], experts[choice + generator() % (spec.experts - choice)]);
      call.ids(token, choice) = experts[choice];
      call.weights(token, choice) = std::uniform_real_distribution(0.2, 1.0)(generator);
    }
  }
  return call;
}

void Call::set_tokens(int64_t first, const Call& source) {
  x.set_rows(first, source.x);
  ids.set_rows(first, source.ids);
  weights.set_rows(first, source.weights);
}

DirtyScratch::DirtyScratch(size_t size, Device device)
    : device_(device),
      memory_(allocate(size + 2 * kScratchGuard, device)),
      bytes_(memory_.get() + kScratchGuard, size) {
  const std::vector<uint8_t> dirt(size + 2 * kScratchGuard, 0xFF);
  copy(memory_.get(), device, dirt.data(), {}, dirt.size());
}

DirtyScratch::~DirtyScratch() {
  if (std::uncaught_exceptions() != 0) return;
  for (const std::byte* guard : {memory_.get(), bytes_.data() + bytes_.size()}) {
    std::array<uint8_t, kScratchGuard> found{};
    copy(found.data(), {}, guard, device_, found.size());
    EXPECT_EQ(std::ranges::count(found, 0xFF), kScratchGuard) << "written outside the scratch";
  }
}

Table run(const Engine& engine, const PackedExperts& experts, const Call& call,
          const CallContext& context) {
  const Device device = engine.device();
  const auto x = Tensor::input(call.x, call.dtype, device, call.x_layout);
  const auto ids = Tensor::input(call.ids, call.id_type, device, call.routing_layout);
  const auto weights = Tensor::input(call.weights, call.weight_type, device, call.routing_layout);
  const auto counts = Tensor::input(call.counts, call.id_type, device, call.routing_layout);
  const auto out = Tensor::output(call.x.rows, call.x.columns, call.dtype, device, call.out_layout);
  engine.run(experts, {x.view(), ids.view(), weights.view(), counts.view(), out.view()}, context);
  return out.read();
}

Subject::Subject(const Target& target, const LayerWeights& weights, const LayerOptions& options)
    : target_(target),
      weights_(weights),
      options_(options),
      layer_(weights, target.device, on_target(target, options)) {}

std::vector<std::string> Subject::tactics(const Call& call) const {
  std::vector<std::string> names = layer_.engine().tactics(call.x.rows);
  EXPECT_FALSE(names.empty()) << label(call, "") << "no tactic";
  return names;
}

Table Subject::run(const Call& call, std::string_view tactic) const {
  try {
    const Engine& engine = layer_.engine();
    const DirtyScratch scratch(engine.scratch_bytes(call.x.rows), engine.device());
    return conformance::run(engine, layer_.experts(), call, {nullptr, scratch.bytes(), tactic});
  } catch (const Error& error) {
    throw Error(error.kind(), label(call, tactic) + error.what());
  }
}

const Table& Subject::expected(const Call& call) {
  static std::map<std::string, Table> results;
  const bool fp4 = target_.engine.activations == Precision::fp4;
  if (fingerprint_.empty()) fingerprint_ = fingerprint(weights_, options_);
  const Call exact{call.x.rounded_to(call.dtype),
                   call.ids,
                   call.weights.rounded_to(call.weight_type),
                   call.counts,
                   DType::f32,
                   DType::i64};
  const std::string key = fmt::format("{} {} {} {} {} {}", fingerprint_, fp4,
                                      hash_of(exact.x.values), hash_of(exact.ids.values),
                                      hash_of(exact.weights.values), hash_of(exact.counts.values));
  if (!results.contains(key)) {
    options_.engine = {fp4 ? Precision::fp4 : Precision::bf16, "reference"};
    if (!reference_) reference_.emplace(weights_, Device{}, options_);
    results[key] = conformance::run(reference_->engine(), reference_->experts(), exact);
  }
  return results[key];
}

std::string Subject::label(const Call& call, std::string_view tactic) const {
  return fmt::format("{} tactic={} M={} {} {}: ", target_.name, tactic, call.x.rows,
                     summary(layer_.engine().spec()), to_string(call.dtype));
}

testing::AssertionResult Subject::close(const Table& actual, const Table& expected) const {
  const Bounds bounds = bounds_of(target_.engine.activations, spec().format);
  double total_error = 0;
  double total = 0;
  double worst = 0;
  int64_t live = 0;
  std::vector<int64_t> wrong;
  for (int64_t row = 0; row < expected.rows; ++row) {
    double error = 0;
    double norm = 0;
    for (int64_t i = 0; i < expected.columns; ++i) {
      const double value = expected(row, i);
      if (std::isnan(value) && std::isnan(actual(row, i))) continue;
      error += (actual(row, i) - value) * (actual(row, i) - value);
      norm += value * value;
    }
    const double relative = error == 0 ? 0 : std::sqrt(error / norm);
    if (!(relative <= bounds.token)) wrong.push_back(row);
    if (std::isnan(relative) || relative > worst) worst = relative;
    total_error += error;
    total += norm;
    if (norm > 0) live += std::min(spec().hidden, layer_.engine().spec().intermediate);
  }
  const double overall = total_error == 0 ? 0 : std::sqrt(total_error / total);
  if (wrong.empty() && (overall <= bounds.batch || live < bounds.least_batch)) {
    return testing::AssertionSuccess();
  }
  std::string message = fmt::format("error {:.3g} (bound {}), worst row {:.3g} (bound {})", overall,
                                    bounds.batch, worst, bounds.token);
  if (!wrong.empty()) {
    message += fmt::format(", {} rows wrong from {} to {}; [{}, 0] is {:.4g} for {:.4g}",
                           wrong.size(), wrong.front(), wrong.back(), wrong.front(),
                           actual(wrong.front(), 0), expected(wrong.front(), 0));
  }
  return testing::AssertionFailure() << message;
}

void Subject::expect_matches(const Call& call, std::string_view note) {
  const Table& reference = expected(call);
  for (const std::string& tactic : tactics(call)) {
    const testing::AssertionResult result = close(run(call, tactic), reference);
    if (!result) ADD_FAILURE() << label(call, tactic) << result.message() << " " << note;
  }
}

}  // namespace moe4::conformance
