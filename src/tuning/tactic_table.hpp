#pragma once

#include <atomic>
#include <mutex>

#include "backends/backend.hpp"
#include "moe4/tuning.hpp"
#include "tuning/cache.hpp"

namespace moe4 {

/// Which tactic serves each size of chunk. Equal engines share one, from any number of threads.
class TacticTable {
 public:
  struct Choice {
    const Tactic* tactic;
    TacticOrigin origin;
  };

  /// The table of an equal engine that is alive, or else a new one, filled from the cache.
  static std::shared_ptr<TacticTable> shared(const Problem& problem, const Backend& backend,
                                             const EngineOptions& options);

  TacticTable(const Problem& problem, const Backend& backend, std::vector<Tactic> tactics);

  /// The tactics that can serve this many tokens, the expected fastest first.
  [[nodiscard]] std::vector<const Tactic*> ranked(int64_t tokens) const;

  [[nodiscard]] Choice explain(int64_t tokens) const;

  /// explain's tactic. After the first call of a size, this is one load.
  [[nodiscard]] const Tactic& choose(int64_t tokens) const;

  [[nodiscard]] TunedTactics tuned() const;
  void set_tuned(TunedTactics tuned);

  [[nodiscard]] const CacheEntry& cache() const { return cache_; }
  [[nodiscard]] std::vector<std::string> take_warnings();

 private:
  [[nodiscard]] Choice decide(int64_t tokens) const;

  Problem problem_;
  const Backend* backend_;
  std::vector<Tactic> tactics_;
  CacheEntry cache_;

  mutable std::mutex mutex_;
  std::vector<std::string> warnings_;
  TunedTactics tuned_;
  mutable std::vector<std::atomic<uint16_t>> chosen_;  ///< By size: a tactic's index + 1, or 0.
};

}  // namespace moe4
