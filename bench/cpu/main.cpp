// Times moe4's CPU backend and ggml on the same layer, tokens and routing, by turns.
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <random>
#include <thread>

#include "ggml_layer.hpp"
#include "moe4/layer.hpp"
#include "moe4/models.hpp"
#include "moe4/random.hpp"

namespace {

using namespace moe4;

struct Options {
  std::vector<std::string> models{"gpt-oss-20b", "qwen3-30b-a3b"};
  std::vector<int> tokens{1, 16, 512};
  std::vector<int> threads{describe({}).multiprocessors};
  std::string tactic;
  double seconds = 1;
  bool alone = false;
};

/// ggml's product takes no global scale, so NVFP4's moves into the block scales.
LayerWeights weights_for_both(const LayerSpec& spec) {
  LayerWeights weights = random_weights(spec);
  if (spec.format == Format::mxfp4) return weights;
  weights.expert = [source = weights.expert](int id) {
    ExpertWeights expert = source(id);
    for (Fp4Matrix* matrix : {&expert.gate, &expert.up, &expert.down}) {
      matrix->global_scale = 1;
      const std::span scales(static_cast<uint8_t*>(matrix->scales.data),
                             matrix->scales.rows * matrix->scales.columns);
      for (uint8_t& scale : scales) scale = 2 + scale % 8;
    }
    return expert;
  };
  return weights;
}

/// FP32 tokens, routed uniformly at random.
class Tokens {
 public:
  Tokens(const LayerSpec& spec, int count)
      : x(int64_t{count} * spec.hidden),
        out(x.size()),
        weights(int64_t{count} * spec.top_k, 1.0F / static_cast<float>(spec.top_k)),
        spec_(spec),
        count_(count) {
    std::mt19937 generator(count);
    for (float& value : x) value = std::normal_distribution<float>()(generator);
    std::vector<int32_t> experts(spec.experts);
    std::iota(experts.begin(), experts.end(), 0);
    for (int token = 0; token < count; ++token) {
      ids.insert(ids.end(), experts.begin(), experts.begin() + spec.top_k);
      std::ranges::shuffle(experts, generator);
    }
  }

  /// The same work on other experts, so that a few tokens do not find theirs in the cache.
  void move_on() {
    for (int32_t& id : ids) id = (id + spec_.top_k) % spec_.experts;
  }

  [[nodiscard]] Batch batch() const {
    return {Matrix::dense(x.data(), DType::f32, count_, spec_.hidden),
            Matrix::dense(ids.data(), DType::i32, count_, spec_.top_k),
            Matrix::dense(weights.data(), DType::f32, count_, spec_.top_k),
            {},
            Matrix::dense(out.data(), DType::f32, count_, spec_.hidden)};
  }

  std::vector<float> x;
  std::vector<float> out;
  std::vector<float> weights;
  std::vector<int32_t> ids;

 private:
  LayerSpec spec_;
  int count_;
};

double milliseconds(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return 1e3 * static_cast<double>(now.tv_sec) + 1e-6 * static_cast<double>(now.tv_nsec);
}

double least_milliseconds(Tokens& tokens, clockid_t clock, double seconds,
                          const std::function<void()>& call) {
  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // The other's threads stop spinning.
  const double end = milliseconds(clock) + 1e3 * seconds;
  double least = INFINITY;
  do {
    tokens.move_on();
    const double start = milliseconds(clock);
    call();
    least = std::min(least, milliseconds(clock) - start);
  } while (milliseconds(clock) < end);
  return least;
}

/// Relative L2, in percent, over the values that `expected` has.
double error(std::span<const float> actual, std::span<const float> expected) {
  double difference = 0;
  double norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(actual[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return 100 * std::sqrt(difference / norm);
}

/// The first token's errors in moe4 and in ggml.
std::array<double, 2> errors_of(const LayerWeights& weights, const Tokens& tokens,
                                const GgmlLayer& ggml) {
  const LayerSpec& spec = weights.spec;
  const Layer reference(weights, Device{},
                        {.engine = {.backend = "reference"}, .ep = {0, spec.experts / spec.top_k}});
  Tokens first(spec, 1);  // Every batch's first token starts on the first experts.
  std::copy_n(tokens.x.begin(), spec.hidden, first.x.begin());
  reference.forward(first.batch());
  return {error(tokens.out, first.out), error(ggml.output(), first.out)};
}

void compare(const std::string& model, const Options& options) {
  const LayerSpec spec = model_spec(model);
  const LayerWeights weights = weights_for_both(spec);
  const Layer layer(weights, Device{}, {.engine = {.backend = "cpu"}});
  const auto ggml = options.alone ? nullptr : std::make_unique<GgmlLayer>(weights);
  for (const int count : options.tokens) {
    for (const int threads : options.threads) {
      DeviceInfo cpu = describe({});
      cpu.multiprocessors = threads;
      const Engine engine(spec, spec.experts, cpu, {.backend = "cpu"});
      const std::string tactic =
          options.tactic.empty() ? engine.tactic_for(count).name : options.tactic;
      // One thread is timed by its own clock, which other programs do not disturb.
      const clockid_t clock = threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC;
      Tokens tokens(spec, count);
      const auto ours = [&] { engine.run(layer.experts(), tokens.batch(), {.tactic = tactic}); };
      fmt::print("{:16} {:12} {:7} {:6} ", model, tactic, threads, count);
      ours();
      if (options.alone) {
        fmt::println("{:9.3f}", least_milliseconds(tokens, clock, options.seconds, ours));
        continue;
      }

      ggml->prepare(tokens.x, tokens.weights, threads);
      const auto theirs = [&] { ggml->run(tokens.ids); };
      theirs();
      const std::array errors = errors_of(weights, tokens, *ggml);
      constexpr int kTurns = 3;
      std::array<double, 2> times{INFINITY, INFINITY};
      for (int turn = 0; turn < kTurns; ++turn) {
        times[0] =
            std::min(times[0], least_milliseconds(tokens, clock, options.seconds / kTurns, ours));
        times[1] =
            std::min(times[1], least_milliseconds(tokens, clock, options.seconds / kTurns, theirs));
      }
      fmt::println("{:9.3f} {:9.3f} {:6.2f} {:9.2f}% {:9.2f}%", times[0], times[1],
                   times[1] / times[0], errors[0], errors[1]);
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  Options options;
  CLI::App app("Times one MoE layer in moe4 and in ggml. Errors are the first token's.");
  app.option_defaults()->delimiter(',')->always_capture_default();
  app.add_option("--models", options.models, "Models with gpt-oss's or the plain SwiGLU");
  app.add_option("--tokens", options.tokens)->check(CLI::PositiveNumber);
  app.add_option("--threads", options.threads)->check(CLI::PositiveNumber);
  app.add_option("--tactic", options.tactic, "moe4's instruction set, such as avx2");
  app.add_option("--seconds", options.seconds, "For each library in each row");
  app.add_flag("--alone", options.alone, "Leave ggml out");
  CLI11_PARSE(app, argc, argv);
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  ggml_log_set([](ggml_log_level /*level*/, const char* /*text*/, void* /*data*/) {}, nullptr);
  fmt::println("{:16} {:12} {:>7} {:>6} {:>9} {:>9} {:>6} {:>10} {:>10}", "model", "tactic",
               "threads", "tokens", "moe4 ms", "ggml ms", "ratio", "moe4 error", "ggml error");
  for (const std::string& model : options.models) compare(model, options);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
