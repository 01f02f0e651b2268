#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "moe4/engine.hpp"

namespace moe4 {

inline constexpr int64_t kDefaultTunedTokens = 8192;

/// Called with the number of buckets done: first 0, and last `total`. It may throw to stop.
using Progress = std::function<void(size_t done, size_t total)>;

/// Draws a bar on standard error, if that is a terminal.
Progress terminal_progress();

struct TuneOptions {
  /// The most tokens in one rank's batch; 0 for kDefaultTunedTokens. Under expert parallelism the
  /// buckets go further, to what all the ranks together can send to one.
  int64_t max_tokens = 0;
  double budget_seconds = 30;  ///< Tuning stops near this, and keeps the buckets that it finished.
  bool again = false;          ///< Also measures the buckets that are tuned already.
  Progress progress;
  Allocator allocator = allocate;  ///< For the trial batches, which are released on return.
  Stream stream = nullptr;         ///< Tuning waits for this stream, and runs on one of its own.
};

struct TunedBucket {
  int64_t tokens = 0;
  std::string tactic;
  std::string default_tactic;
  /// For each tactic that was timed. Empty if the bucket was tuned before, or has one candidate.
  std::map<std::string, double> microseconds;
};

struct TuneReport {
  std::vector<TunedBucket> buckets;
  std::vector<std::string> warnings;  ///< What was left undone or ignored, and why.
  double seconds = 0;
};

/// Times the engine's tactics on these packed weights, which it only reads. The choices serve every
/// equal engine in the process, and through the cache, later ones.
TuneReport tune(const Engine& engine, const Matrix& packed, const TuneOptions& options = {});

/// Each tuned bucket's tactic, by its token count.
using TunedTactics = std::map<int64_t, std::string>;

TunedTactics tuned_tactics(const Engine& engine);

/// Replaces the choices of every equal engine in the process, as to follow another rank's.
void set_tuned_tactics(const Engine& engine, const TunedTactics& tactics);

/// Why the engine's cache file was ignored, if it was and nobody has been told yet.
std::vector<std::string> take_cache_warnings(const Engine& engine);

}  // namespace moe4
