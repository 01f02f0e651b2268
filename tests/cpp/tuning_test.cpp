// The tuner over a backend whose tactics take scripted times on a simulated clock.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <set>

#include "fail.hpp"
#include "format/elements.hpp"
#include "layer/engine_state.hpp"
#include "tuning/tuner.hpp"

namespace moe4 {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

struct Script {
  std::string name;
  std::function<double(double tokens)> microseconds;
  double estimate = 1;
  int64_t max_tokens = kMaxTokens;
  bool batch_invariant = true;
  std::optional<float> last_row;  ///< What it writes there instead of the right 1.
};

auto always(double microseconds) {
  return [microseconds](double /*tokens*/) { return microseconds; };
}

class ScriptedBackend final : public Backend {
 public:
  static constexpr size_t kExpertBytes = 1024;
  std::vector<Script> scripts;
  std::function<void(const Job&)> observe;
  mutable double now = 0;
  mutable int estimates = 0;
  mutable std::vector<std::string> runs;

  std::string_view name() const override { return "scripted"; }
  std::optional<std::string> refusal(const Problem& /*problem*/) const override { return {}; }
  size_t expert_bytes(const Problem& /*problem*/) const override { return kExpertBytes; }
  void pack(const Problem& /*problem*/, const ExpertSource& /*source*/,
            std::span<const int> /*rows*/, std::byte* /*packed*/,
            Stream /*stream*/) const override {}
  void route(const Problem& /*problem*/, const RoutingJob& /*job*/) const override {}
  size_t scratch_bytes(const Problem& /*problem*/, int64_t tokens) const override {
    return 1024 * tokens;
  }

  std::vector<Tactic> tactics(const Problem& /*problem*/) const override {
    std::vector<Tactic> all;
    all.reserve(scripts.size());
    for (const Script& script : scripts) {
      all.push_back(
          {script.name, static_cast<int>(all.size()), script.max_tokens, script.batch_invariant});
    }
    return all;
  }

  double estimate(const Problem& /*problem*/, const Tactic& tactic,
                  int64_t /*tokens*/) const override {
    ++estimates;
    return scripts[tactic.id].estimate;
  }

  void run(const Problem& /*problem*/, const Tactic& tactic, const Job& job) const override {
    const Script& script = scripts[tactic.id];
    now += 1e-6 * script.microseconds(static_cast<double>(job.x.rows));
    runs.push_back(tactic.name);
    if (observe) observe(job);
    auto* out = static_cast<uint16_t*>(job.out.data);
    std::fill_n(out, job.out.rows * job.out.columns, encode_bf16(1));
    if (script.last_row) store_float(job.out, job.out.rows - 1, 0, *script.last_row);
  }
};

class Tuning : public testing::Test {
 protected:
  Tuning() {
    setenv("MOE4_CACHE_DIR", folder.c_str(), 1);
    // The estimates favour "narrow" everywhere, but "wide" is faster from 100 tokens on.
    backend.scripts = {{"narrow", [](double tokens) { return 1000 + 10 * tokens; }},
                       {"wide", [](double tokens) { return 1900 + tokens; }, 1.5}};
  }
  ~Tuning() override {
    unsetenv("MOE4_CACHE_DIR");
    fs::remove_all(folder);
  }

  Engine engine(const EngineOptions& options = {}) {
    return Engine(std::make_shared<Engine::State>(problem, backend, options));
  }

  TuneReport tune(const Engine& tuned, const TuneOptions& options) {
    const Matrix packed = Matrix::dense(weights.get(), DType::u8, problem.local_experts,
                                        ScriptedBackend::kExpertBytes);
    return moe4::tune(tuned, packed, options, [this] { return backend.now; });
  }

  static std::string choice(const Engine& engine, int64_t tokens) {
    const auto [name, origin] = engine.tactic_for(tokens);
    return fmt::format("{} {}", name, to_string(origin));
  }

  fs::path cache_file() { return engine().state().tactics->cache().file(); }

  fs::path folder = fs::path(testing::TempDir()) / fmt::format("moe4-tuning-{}", getpid());
  ScriptedBackend backend;
  Problem problem{{Format::mxfp4, 32, 4, 32, 32}, 32, Precision::bf16, {.name = "mock"}};
  Memory weights = allocate(32 * ScriptedBackend::kExpertBytes, {});
};

TEST_F(Tuning, BucketsRunFromOneToTheCeiling) {
  EXPECT_THAT(tuning_buckets(engine(), 1), ElementsAre(1));
  EXPECT_THAT(tuning_buckets(engine(), 20), ElementsAre(1, 2, 3, 4, 6, 8, 12, 16, 20));
  EXPECT_EQ(tuning_buckets(engine(), 0).back(), kDefaultTunedTokens);
  EXPECT_EQ(tuning_buckets(engine(), kMaxTokens).back(), engine().state().max_chunk);
  EXPECT_THROW(tuning_buckets(engine(), -1), Error);
  problem.local_experts = 4;
  EXPECT_EQ(tuning_buckets(engine(), 100).back(), 800);
}

TEST_F(Tuning, SaysWhichTacticServesASizeAndWhy) {
  const Engine tuned = engine();
  const Engine equal = engine();
  EXPECT_EQ(choice(tuned, 2048), "narrow default");
  EXPECT_THAT(tune(tuned, {.max_tokens = 2048}).warnings, IsEmpty());
  EXPECT_EQ(choice(tuned, 1), "narrow tuned");
  EXPECT_EQ(choice(tuned, 99), "narrow nearest");
  EXPECT_EQ(choice(tuned, 120), "wide nearest");
  EXPECT_EQ(choice(tuned, 2048), "wide tuned");
  EXPECT_EQ(choice(tuned, 3500), "wide nearest");
  EXPECT_EQ(choice(tuned, 16384), "narrow default");
  EXPECT_EQ(choice(equal, 2048), "wide tuned");
}

TEST_F(Tuning, CallsFollowTheTableWithoutRankingAgain) {
  const Engine tuned = engine();
  const TacticTable& table = *tuned.state().tactics;
  EXPECT_EQ(table.choose(500).name, "narrow");
  tune(tuned, {.max_tokens = 512});
  EXPECT_EQ(table.choose(500).name, "wide");
  backend.estimates = 0;
  EXPECT_EQ(table.choose(500).name, "wide");
  EXPECT_EQ(backend.estimates, 0);
}

TEST_F(Tuning, ANeighboursTacticServesOnlyTheSizesThatItCan) {
  backend.scripts.push_back({"tiny", always(10), 2, 16});
  const Engine tuned = engine();
  tune(tuned, {.max_tokens = 32});
  EXPECT_EQ(choice(tuned, 16), "tiny tuned");
  EXPECT_EQ(choice(tuned, 17), "narrow nearest");
}

TEST_F(Tuning, AFasterTacticThatIsWrongInOneValueNeverWins) {
  backend.scripts.push_back(
      {.name = "wrong", .microseconds = always(10), .estimate = 2, .last_row = 2});
  backend.scripts.push_back(
      {.name = "nan", .microseconds = always(10), .estimate = 2, .last_row = NAN});
  const Engine tuned = engine();
  const TuneReport report = tune(tuned, {.max_tokens = 1024});
  EXPECT_EQ(choice(tuned, 1), "narrow tuned");
  EXPECT_EQ(choice(tuned, 1024), "wide tuned");
  EXPECT_THAT(report.warnings, testing::Contains(HasSubstr("wrong is not used for 1024 tokens")));
}

TEST_F(Tuning, TheDefaultStaysUnlessClearlyBeaten) {
  int call = 0;
  backend.scripts = {{"default", always(1000)},
                     {"hair", always(995), 2},
                     {"lucky", [&](double /*tokens*/) { return ++call % 2 == 0 ? 900 : 1050; }, 2}};
  const Engine tuned = engine();
  tune(tuned, {.max_tokens = 1});
  EXPECT_EQ(choice(tuned, 1), "default tuned");
  backend.scripts[1].microseconds = always(980);
  tune(tuned, {.max_tokens = 1, .again = true});
  EXPECT_EQ(choice(tuned, 1), "hair tuned");
}

TEST_F(Tuning, HopelessAndNonInvariantTacticsAreNotRun) {
  backend.scripts.push_back({"hopeless", always(1), 100});
  backend.scripts.push_back({"split", always(1), 1, kMaxTokens, false});
  tune(engine({.batch_invariant = true}), {.max_tokens = 8});
  EXPECT_THAT(std::set(backend.runs.begin(), backend.runs.end()), ElementsAre("narrow", "wide"));
}

TEST_F(Tuning, NoExpertIsReadAgainWhileTheCacheMayHoldIt) {
  problem.device.l2_cache = 40 * ScriptedBackend::kExpertBytes;  // More than the layer.
  std::vector<const std::byte*> reads;
  backend.observe = [&](const Job& job) {
    for (int choice = 0; choice < job.slots.top_k; ++choice) {
      reads.push_back(job.packed + job.slots.expert(0, choice) * ScriptedBackend::kExpertBytes);
    }
  };
  tune(engine(), {.max_tokens = 1});
  ASSERT_GT(reads.size(), 400);
  for (auto read = reads.begin(); read + 100 < reads.end(); ++read) {
    ASSERT_EQ(std::count(read, read + 100, *read), 1);
  }
}

TEST_F(Tuning, StopsNearTheBudgetAndKeepsWhatItFinished) {
  backend.scripts = {{"slow", always(30'000)}, {"fast", always(20'000), 2}};
  std::vector<std::pair<size_t, size_t>> steps;
  const TuneReport report = tune(
      engine(), {.budget_seconds = 2,
                 .progress = [&](size_t done, size_t total) { steps.emplace_back(done, total); }});
  EXPECT_NEAR(report.seconds, 1.8, 0.2);
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("budget of 2 s")));
  EXPECT_EQ(steps.front().first, 0);
  EXPECT_EQ(steps.back().first, steps.back().second);
  EXPECT_EQ(choice(engine(), 6), "fast tuned");
  EXPECT_EQ(choice(engine(), 1024), "slow default");
}

TEST_F(Tuning, AnInterruptionKeepsWhatWasFinished) {
  const auto interrupt = [](size_t done, size_t /*total*/) { require(done < 3, "interrupted"); };
  EXPECT_THROW(tune(engine(), {.progress = interrupt}), Error);
  EXPECT_EQ(tuned_tactics(engine()).size(), 3);
}

TEST_F(Tuning, WithLittleMemoryItTunesSmallBatchesAndKeepsNothing) {
  std::vector<std::weak_ptr<std::byte>> given;
  size_t limit = 0;
  const auto scarce = [&](size_t bytes, Device device) {
    if (bytes > limit) fail(ErrorKind::out_of_memory, "full");
    Memory memory = allocate(bytes, device);
    given.push_back(memory);
    return memory;
  };
  const Engine tuned = engine();
  EXPECT_THAT(tune(tuned, {.allocator = scarce}).warnings, ElementsAre(HasSubstr("memory")));
  EXPECT_EQ(choice(tuned, 1), "narrow default");
  limit = 1 << 19;
  EXPECT_THAT(tune(tuned, {.allocator = scarce}).warnings,
              ElementsAre(HasSubstr("before 768 tokens")));
  EXPECT_EQ(choice(tuned, 512), "wide tuned");
  EXPECT_TRUE(std::ranges::all_of(given, &std::weak_ptr<std::byte>::expired));
}

TEST_F(Tuning, AWarmStartRunsNothing) {
  tune(engine(), {.max_tokens = 256});
  backend.runs.clear();
  EXPECT_EQ(choice(engine(), 256), "wide tuned");
  EXPECT_EQ(tune(engine(), {.max_tokens = 256}).buckets.back().tactic, "wide");
  EXPECT_THAT(backend.runs, IsEmpty());
}

TEST_F(Tuning, DifferentLayersAndDevicesShareNoEntry) {
  tune(engine(), {.max_tokens = 1});
  const Problem original = problem;
  for (const auto& change : std::vector<std::function<void()>>{
           [&] { problem.spec.format = Format::nvfp4; }, [&] { problem.spec.activation.limit = 7; },
           [&] { problem.activations = Precision::fp8; }, [&] { problem.local_experts = 16; },
           [&] { problem.device.name = "another"; }, [&] { problem.device.multiprocessors = 7; }}) {
    change();
    EXPECT_THAT(tuned_tactics(engine()), IsEmpty());
    problem = original;
  }
  EXPECT_EQ(tuned_tactics(engine()).size(), 1);
}

TEST_F(Tuning, ADamagedOrForeignFileCostsAWarningAndIsMended) {
  tune(engine(), {.max_tokens = 256});
  std::string good;
  std::getline(std::ifstream(cache_file()), good, '\0');
  const auto edited = [&](std::string_view from, std::string_view to) {
    return std::string(good).replace(good.rfind(from), from.size(), to);
  };
  const auto bucket = [&](std::string_view to) { return edited("\"tokens\": 256", to); };
  for (const std::string& text :
       {std::string(), good.substr(0, good.size() / 2), std::string(100'000, '['),
        good + std::string(1 << 20, ' '), edited("mock", "H100"),
        edited("\"version\": 1", "\"version\": 2"),
        edited("\"tactic\": \"wide", "\"tactic\": \"gone"), bucket("\"tokens\": -1"),
        bucket("\"tokens\": 1e300")}) {
    std::ofstream(cache_file()) << text;
    const Engine loaded = engine();
    EXPECT_THAT(take_cache_warnings(loaded), ElementsAre(HasSubstr("ignoring the tuning cache")));
    EXPECT_EQ(choice(loaded, 256), "narrow default");
  }
  tune(engine(), {.max_tokens = 256});
  EXPECT_EQ(choice(engine(), 256), "wide tuned");
}

TEST_F(Tuning, ACacheThatCannotBeWrittenCostsAWarning) {
  std::ofstream(folder) << "a file, where a folder should be";
  const Engine tuned = engine();
  EXPECT_THAT(tune(tuned, {.max_tokens = 256}).warnings, ElementsAre(HasSubstr("cannot write")));
  EXPECT_EQ(choice(tuned, 256), "wide tuned");
}

TEST_F(Tuning, ARankAdoptsWhatAnotherWroteWhileItWasMeasuring) {
  const Engine tuned = engine();
  std::vector<std::string> warnings;
  const auto other_rank = [&](size_t done, size_t /*total*/) {
    if (done == 1)
      tuned.state().tactics->cache().merge({{2, "wide"}, {64, "wide"}}, false, warnings);
  };
  tune(tuned, {.max_tokens = 3, .progress = other_rank});
  EXPECT_EQ(tuned_tactics(tuned),
            (TunedTactics{{1, "narrow"}, {2, "wide"}, {3, "narrow"}, {64, "wide"}}));
  set_tuned_tactics(tuned, {{1, "wide"}});
  EXPECT_EQ(choice(tuned, 1), "wide tuned");
  EXPECT_THROW(set_tuned_tactics(tuned, {{1, "other"}}), Error);
}

TEST_F(Tuning, ConcurrentProcessesLoseNoBucket) {
  constexpr int kRanks = 4;
  constexpr int kBucketsEach = 25;
  const CacheEntry cache = engine().state().tactics->cache();
  std::vector<std::string> warnings;
  for (int rank = 0; rank < kRanks; ++rank) {
    if (fork() != 0) continue;
    for (int i = 1; i <= kBucketsEach; ++i)
      cache.merge({{rank * kBucketsEach + i, "wide"}}, false, warnings);
    _exit(0);
  }
  for (int rank = 0; rank < kRanks; ++rank) wait(nullptr);
  EXPECT_EQ(cache.read(warnings).size(), kRanks * kBucketsEach);
}

}  // namespace
}  // namespace moe4
