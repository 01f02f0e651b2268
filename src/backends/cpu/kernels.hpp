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

/// A token's choice of a local expert. A call's slots are sorted by expert, and a token's outputs
/// are added up in that order.
struct Slot {
  static constexpr int kNone = -1;

  int token;
  float weight;
  int previous;  ///< Of the same token's slots.
  int next;
};

/// A run of slots that chose the same expert.
struct Team {
  int expert;
  int first;  ///< Within the wave.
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

struct Workspace {
  Slot* slots;
  int32_t* last_slots;  ///< [tokens]
  float* partial_sums;  ///< [tokens, hidden], for tokens with slots in several waves.
  // The rest have a row for each slot of one wave.
  Operands hidden;
  Operands inputs;
  float* outputs;  ///< Weighted, down.outputs() wide. They take the place of the inputs.
};

/// A run of teams that go through the stages together. It is small, so that what one stage leaves
/// for the next stays in the cache.
struct Wave {
  const LayerSpec& spec;
  const Job& job;
  PackedExpert layout;
  Workspace work;
  int first = 0;
  int size = 0;

  [[nodiscard]] const Slot& slot(int index) const { return work.slots[first + index]; }
  [[nodiscard]] const std::byte* expert_of(const Team& team) const {
    return job.packed + team.expert * layout.bytes();
  }
  [[nodiscard]] float* output(int64_t index) const {
    return work.outputs + index * layout.down.outputs();
  }
};

struct Kernels {
  std::string_view name;
  int word_columns;

  void (*gather)(const Wave& wave, const Team& team, int member);
  void (*gate_up)(const Wave& wave, const Task& task);
  void (*down)(const Wave& wave, const Task& task);
  void (*combine)(const Wave& wave, int index);
  void (*clear)(const Matrix& out, int token);
  void (*logits)(const LayerSpec& spec, const RoutingJob& job, int first_token, int first_expert);
  /// Rewrites a slot's finished intermediate for the down product. Null where that needs nothing.
  void (*encode_hidden)(const Wave& wave, const Team& team, int member);
};

/// Those that this CPU can run, the fastest first.
std::span<const Kernels> supported_kernels();

}  // namespace moe4::cpu
