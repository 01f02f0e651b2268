#pragma once

#include "backends/backend.hpp"
#include "moe4/engine.hpp"
#include "tuning/tactic_table.hpp"

namespace moe4 {

struct Engine::State {
  State(const Problem& problem, const Backend& backend, const EngineOptions& options);

  Problem problem;
  const Backend* backend;
  size_t expert_bytes;
  int64_t max_chunk;  ///< The most tokens whose scratch fits the limit.
  std::shared_ptr<TacticTable> tactics;

  /// How many tokens run at a time: the chunks of a large batch are equal, so none is tiny.
  [[nodiscard]] int64_t chunk_for(int64_t tokens) const;
};

}  // namespace moe4
