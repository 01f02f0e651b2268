// What is compiled once for each instruction set.
#pragma once

#include <span>
#include <string_view>

#include "backends/backend.hpp"
#include "backends/cpu/layout.hpp"

namespace moe4::cpu {

/// What a kernel multiplies a lane by: one FP32 activation, or two BF16 ones.
using Word = uint32_t;

/// A team's activations are stored [chunk][slot][kChunkWords], the order in which they are read.
inline constexpr int kChunkWords = 64;

/// At most this many slots share one pass over an expert. Their activations stay in the L2 cache.
inline constexpr int kTeamSlots = 96;

/// A tile may read, and ignore, this many words past the last team's activations.
inline constexpr int kOverreadWords = 16 * kChunkWords;

/// The router's kernel takes this many tokens and experts at a time.
inline constexpr int kRouterTokens = 4;
inline constexpr int kRouterExperts = 32;

/// Consecutive slots, in the order of their experts, that chose the same one.
struct Team {
  int expert;
  int first;
  int size;
};

/// A run of panels of one product, for one team.
struct Task {
  Team team;
  int first_panel;
  int panels;
};

/// Activations, with room for the same number of words for each slot.
struct Operands {
  Word* words;
  int64_t slot_words;

  [[nodiscard]] Word* of(const Team& team) const { return words + team.first * slot_words; }
};

/// One call's arrays. Those with an entry for each slot are in the order of the slots' experts.
struct Workspace {
  int32_t* places;  ///< [tokens, top_k]: where each choice is in that order, or Slots::kNone.
  int32_t* tokens;
  float* weights;
  Operands hidden;
  Operands inputs;
  float* outputs;  ///< [slots, down.outputs()], weighted. It takes the place of the inputs.
};

struct Call {
  const LayerSpec& spec;
  const Job& job;
  PackedExpert layout;
  Workspace work;
};

struct Kernels {
  std::string_view name;
  int word_columns;

  void (*gather)(const Call& call, const Team& team);
  void (*gate_up)(const Call& call, const Task& task);
  void (*down)(const Call& call, const Task& task);
  void (*combine)(const Call& call, int token);
  void (*logits)(const LayerSpec& spec, const RoutingJob& job, int first_token, int first_expert);
};

/// Those that this CPU can run, the fastest first.
std::span<const Kernels> supported_kernels();

}  // namespace moe4::cpu
