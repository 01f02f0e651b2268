#include "tuning/tuner.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <utility>

#include "fail.hpp"
#include "layer/engine_state.hpp"
#include "layer/validation.hpp"
#include "tuning/workload.hpp"

namespace moe4 {
namespace {

constexpr double kHopeless = 2.5;        ///< Of the best estimate: such a tactic is not timed.
constexpr double kOutOfReach = 1.12;     ///< Of the best time: such a tactic is not timed again.
constexpr double kClearWin = 0.99;       ///< Of the default's time.
constexpr double kSampleSeconds = 5e-4;  ///< Events resolve about a thousandth of this.
constexpr int kRounds = 5;

struct Entrant {
  const Tactic* tactic;
  Replay replay;
  int replays = 1;
  std::vector<double> samples;

  [[nodiscard]] double seconds() const { return median(samples); }

  /// Round by round, so that a drift of the clock rate favours neither.
  [[nodiscard]] bool clearly_beats(const Entrant& other) const {
    if (samples.size() < kRounds) return false;
    std::vector<double> ratios(other.samples.size());
    std::ranges::transform(samples, other.samples, ratios.begin(), std::divides{});
    return median(ratios) < kClearWin &&
           std::ranges::count_if(ratios, [](double ratio) { return ratio >= 1; }) <= 1;
  }
};

class Tuner {
 public:
  Tuner(const Engine& engine, const Matrix& packed, const TuneOptions& options, const Clock& clock)
      : engine_(engine),
        packed_(packed),
        options_(options),
        clock_(clock),
        table_(*engine.state().tactics) {}

  TuneReport run() {
    const std::vector<int64_t> buckets = tuning_buckets(engine_, options_.max_tokens);
    report_.warnings = table_.take_warnings();
    TunedTactics known = table_.tuned();
    std::vector<std::string> told_on_loading;
    known.merge(table_.cache().read(told_on_loading));
    table_.set_tuned(known);
    try {
      for (const int64_t tokens : buckets) {
        if (options_.progress) options_.progress(report_.buckets.size(), buckets.size());
        TunedBucket bucket{.tokens = tokens, .default_tactic = table_.ranked(tokens).front()->name};
        if (options_.again || !known.contains(tokens)) {
          if (!choose(bucket, buckets.back())) break;
          fresh_[tokens] = bucket.tactic;
        }
        report_.buckets.push_back(std::move(bucket));
      }
    } catch (...) {
      save();
      throw;
    }
    save();
    if (options_.progress) options_.progress(buckets.size(), buckets.size());
    report_.seconds = clock_() - start_;
    return std::move(report_);
  }

 private:
  /// False, with a warning, if time or memory has run out.
  bool choose(TunedBucket& bucket, int64_t ceiling) {
    const int64_t tokens = bucket.tokens;
    bucket.tactic = bucket.default_tactic;
    std::vector<const Tactic*> tactics = candidates(tokens);
    if (tactics.size() == 1) return true;
    if (clock_() - start_ + last_bucket_seconds_ > options_.budget_seconds) {
      return stop(tokens, fmt::format("the budget of {} s is spent", options_.budget_seconds));
    }
    if (!workload_) reserve(tokens, ceiling);
    if (!workload_ || tokens > capacity_)
      return stop(tokens, "the device has too little free memory");

    const double before = clock_();
    bucket.tactic = winner(*workload_, std::move(tactics), bucket).name;
    last_bucket_seconds_ = clock_() - before;
    return true;
  }

  bool stop(int64_t tokens, std::string_view cause) {
    report_.warnings.push_back(
        fmt::format("tuning stopped before {} tokens, as {}; larger batches keep their tactics",
                    tokens, cause));
    return false;
  }

  /// The default first.
  [[nodiscard]] std::vector<const Tactic*> candidates(int64_t tokens) const {
    const Engine::State& state = engine_.state();
    const auto estimate = [&](const Tactic* tactic) {
      return state.backend->estimate(state.problem, *tactic, tokens);
    };
    std::vector<const Tactic*> tactics = table_.ranked(tokens);
    const double most = kHopeless * estimate(tactics.front());
    std::erase_if(tactics, [&](const Tactic* tactic) { return estimate(tactic) > most; });
    return tactics;
  }

  /// Allocates for the largest batch that fits, if that is at least `least` tokens.
  void reserve(int64_t least, int64_t most) {
    for (capacity_ = most; capacity_ >= least; capacity_ /= 2) {
      try {
        workload_ = std::make_unique<Workload>(
            engine_, packed_, Workload::Capacity{capacity_, copies_for_cold_cache(engine_), 2},
            options_.allocator, options_.stream);
        return;
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::out_of_memory) throw;
      }
    }
  }

  std::vector<Entrant> race(Workload& workload, std::span<const Tactic* const> tactics,
                            int64_t tokens) {
    // Kernels overlap their predecessors, and small batches differ much in their routing.
    const int on_gpu = tokens <= 512 ? 8 : 2;
    const int calls = std::max(engine_.device().kind == DeviceKind::cuda ? on_gpu : 1,
                               workload.calls_for_cold_cache(tokens));
    workload.prepare(tokens, calls);
    std::vector<Entrant> entrants;
    std::vector<double> best_times;  // One slow sample may be an accident.
    for (const Tactic* tactic : tactics) {
      Entrant& entrant =
          entrants.emplace_back(Entrant{tactic, workload.record(tactic->name, clock_)});
      const double seconds = best_times.emplace_back(entrant.replay(1));
      entrant.replays =
          static_cast<int>(std::clamp(kSampleSeconds / (seconds * calls), 1.0, 100.0));
    }
    for (int round = 0; round < kRounds; ++round) {
      const double limit = kOutOfReach * std::ranges::min(best_times);
      if (round > 0 && std::ranges::min(std::span(best_times).subspan(1)) > limit) break;
      for (size_t i = 0; i < entrants.size(); ++i) {
        Entrant& entrant = entrants[i];
        if (round > 0 && i > 0 && best_times[i] > limit) continue;
        const double seconds = entrant.samples.emplace_back(entrant.replay(entrant.replays));
        best_times[i] = std::min(best_times[i], seconds);
      }
    }
    return entrants;
  }

  const Tactic& winner(Workload& workload, std::vector<const Tactic*> tactics,
                       TunedBucket& bucket) {
    const Tactic& standard = *tactics.front();
    const Errors each = error_bounds(engine_.state().problem.activations);
    // A wrong tactic may have put right ones out of the race, so they run again without it.
    while (tactics.size() > 1) {
      const std::vector<Entrant> entrants = race(workload, tactics, bucket.tokens);
      const Entrant* best = &entrants.front();
      for (const Entrant& entrant : entrants) {
        bucket.microseconds[entrant.tactic->name] = 1e6 * entrant.seconds();
        if (entrant.clearly_beats(entrants.front()) && entrant.seconds() < best->seconds())
          best = &entrant;
      }
      if (best->tactic == &standard) break;
      const Errors errors = workload.difference(best->tactic->name, standard.name);
      if (errors.within({2 * each.batch, 2 * each.token})) return *best->tactic;
      report_.warnings.push_back(fmt::format(
          "tactic {} is not used for {} tokens: a token's result differs from {}'s by {:.1f}%",
          best->tactic->name, bucket.tokens, standard.name, 100 * errors.token));
      std::erase(tactics, best->tactic);
    }
    return standard;
  }

  void save() {
    TunedTactics all = table_.tuned();
    if (!fresh_.empty()) {
      TunedTactics merged = table_.cache().merge(fresh_, options_.again, report_.warnings);
      for (const auto& [tokens, name] : fresh_) all[tokens] = merged[tokens];
      all.merge(merged);
      table_.set_tuned(all);
    }
    for (TunedBucket& bucket : report_.buckets) {
      if (all.contains(bucket.tokens)) bucket.tactic = all[bucket.tokens];
    }
  }

  const Engine& engine_;
  const Matrix& packed_;
  const TuneOptions& options_;
  const Clock& clock_;
  TacticTable& table_;
  double start_ = clock_();
  double last_bucket_seconds_ = 0;
  std::unique_ptr<Workload> workload_;
  int64_t capacity_ = 0;
  TunedTactics fresh_;
  TuneReport report_;
};

}  // namespace

std::vector<int64_t> tuning_buckets(const Engine& engine, int64_t max_tokens) {
  expect_token_count(max_tokens);
  const int ranks = ceil_div(engine.spec().experts, engine.local_experts());
  const int64_t ceiling = std::min((max_tokens == 0 ? kDefaultTunedTokens : max_tokens) * ranks,
                                   engine.state().max_chunk);
  std::vector<int64_t> buckets;
  for (uint64_t tokens = 1; std::cmp_less(tokens, ceiling);
       tokens += ceil_div(std::bit_floor(tokens), 2)) {
    buckets.push_back(static_cast<int64_t>(tokens));
  }
  buckets.push_back(ceiling);
  return buckets;
}

TuneReport tune(const Engine& engine, const Matrix& packed, const TuneOptions& options,
                const Clock& clock) {
  validate_packed(engine, packed);
  require(options.budget_seconds > 0, "the budget is {} s, but must be positive",
          options.budget_seconds);
  return Tuner(engine, packed, options, clock).run();
}

TuneReport tune(const Engine& engine, const Matrix& packed, const TuneOptions& options) {
  return tune(engine, packed, options, steady_seconds);
}

TunedTactics tuned_tactics(const Engine& engine) { return engine.state().tactics->tuned(); }

void set_tuned_tactics(const Engine& engine, const TunedTactics& tactics) {
  engine.state().tactics->set_tuned(tactics);
}

std::vector<std::string> take_cache_warnings(const Engine& engine) {
  return engine.state().tactics->take_warnings();
}

Progress terminal_progress() {
  if (isatty(STDERR_FILENO) == 0) return {};
  return [](size_t done, size_t total) {
    constexpr size_t kWidth = 30;
    std::fputs("\r\033[K", stderr);
    if (done == total) return;
    fmt::print(stderr, "tuning [{:{}}] {}/{}", std::string(kWidth * done / total, '#'), kWidth,
               done, total);
  };
}

}  // namespace moe4
