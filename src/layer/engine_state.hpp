#pragma once

#include "backends/backend.hpp"
#include "moe4/engine.hpp"

namespace moe4 {

struct Engine::State {
  Problem problem;
  const Backend* backend = nullptr;
  size_t expert_bytes = 0;
  int64_t max_chunk = 0;        ///< The most tokens whose scratch fits the limit.
  std::vector<Tactic> tactics;  ///< Only the invariant ones, if the options ask for that.

  /// How many tokens run at a time: the chunks of a large batch are equal, so none is tiny.
  [[nodiscard]] int64_t chunk_for(int64_t tokens) const;

  /// The tactics that can serve a batch, the expected fastest first.
  [[nodiscard]] std::vector<const Tactic*> ranked(int64_t tokens) const;
};

}  // namespace moe4
