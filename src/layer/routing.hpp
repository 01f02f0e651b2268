// The routing rules, for every backend: from one token's logits to its ids and weights.
#pragma once

#include <cfloat>

#include "format/elements.hpp"
#include "layer/activation.hpp"
#include "moe4/router.hpp"

namespace moe4 {

/// A router's weights as the backends read them. Absent arrays are null.
struct PackedRouter {
  /// Rows are padded with zeros to a multiple of this many columns.
  static constexpr int kColumnMultiple = 64;

  /// BF16 [planes, experts, padded_width]. The planes sum to the FP32 weights, so BF16 products
  /// give FP32 logits; BF16 weights take one plane.
  const uint16_t* weight = nullptr;
  int planes = 0;
  int padded_width = 0;
  const float* logit_bias = nullptr;
  const float* selection_bias = nullptr;
  const float* expert_scale = nullptr;
  const int32_t* token_experts = nullptr;
  int vocabulary = 0;

  bool operator==(const PackedRouter&) const = default;
};

/// One chunk of a router's call, of at least one token.
struct RoutingJob {
  PackedRouter router;
  RouterInput input;
  int tokens = 0;
  float* logits = nullptr;  ///< Scratch: [tokens, experts].
  int32_t* ids = nullptr;
  float* weights = nullptr;
  Stream stream = nullptr;
};

struct Candidate {
  float key;
  int index;

  [[nodiscard]] MOE4_HOST_DEVICE bool beats(const Candidate& other) const {
    return key > other.key || (key == other.key && index < other.index);
  }
};

/// Routes one token. `board` is one float for each expert, which all the team can read.
///
/// A Team is the threads that do so together: one on the CPU, and a warp on a GPU. Its
/// for_each(experts, visit) calls visit(i, id) for a member's ith expert, which a warp keeps in
/// registers, and may also visit ids past the last.
template <class Team>
class TokenRouter {
 public:
  MOE4_HOST_DEVICE TokenRouter(const LayerSpec& spec, const RoutingJob& job, float* board)
      : spec_(spec), job_(job), board_(board) {}

  /// Reads the caller's logits, or else those already computed in the job's.
  MOE4_HOST_DEVICE void route(int64_t token) {
    load_logits(token);
    score();
    if (job_.router.token_experts != nullptr) {
      look_up(load_integer(job_.input.token_ids, token, 0));
    } else {
      if (spec_.routing.top_groups < spec_.routing.groups) drop_losing_groups();
      choose();
    }
    weigh(job_.ids + token * spec_.top_k, job_.weights + token * spec_.top_k);
  }

 private:
  // Live keys are at least -FLT_MAX, so a NaN or -inf logit still gives distinct, valid ids.
  static constexpr float kDropped = -INFINITY;
  static constexpr int kChoicesEach = kMaxTopK / Team::kSize;
  static constexpr int kGroupsEach = kMaxGroups / Team::kSize;

  template <class Visit>
  MOE4_HOST_DEVICE void for_each(Visit visit) {
    Team::for_each(spec_.experts, visit);
  }

  [[nodiscard]] MOE4_HOST_DEVICE bool exists(int expert) const { return expert < spec_.experts; }
  [[nodiscard]] MOE4_HOST_DEVICE int clamped(int expert) const {
    return exists(expert) ? expert : spec_.experts - 1;
  }

  MOE4_HOST_DEVICE void load_logits(int64_t token) {
    const Matrix& given = job_.input.logits;
    if (given.present()) {
      for_each([&](int i, int e) { keys_[i] = load_float(given, token, clamped(e)); });
    } else {
      for_each([&](int i, int e) { keys_[i] = job_.logits[token * spec_.experts + clamped(e)]; });
    }
  }

  MOE4_HOST_DEVICE Candidate best_key() {
    Candidate best{kDropped, spec_.experts - 1};
    for_each([&](int i, int e) {
      if (keys_[i] > best.key) best = {keys_[i], e};
    });
    return Team::best(best);
  }

  /// Turns the logits, in keys_, into scores and into the keys that rank them.
  MOE4_HOST_DEVICE void score() {
    if (spec_.routing.scoring == Scoring::softmax) {
      const float peak = best_key().key;
      float total = 0;
      for_each([&](int i, int e) {
        scores_[i] = expf(keys_[i] - peak);
        total += exists(e) ? scores_[i] : 0;
      });
      const float inverse = 1 / Team::sum(total);
      for_each([&](int i, int /*e*/) { scores_[i] *= inverse; });
    } else if (spec_.routing.scoring == Scoring::sigmoid) {
      for_each([&](int i, int /*e*/) { scores_[i] = sigmoid(keys_[i]); });
    } else {
      for_each([&](int i, int /*e*/) {
        scores_[i] = sqrtf(keys_[i] > 20 ? keys_[i] : log1pf(expf(keys_[i])));
      });
    }
    // Scores saturate, so the logits stay as the keys where they give the same order.
    if (const float* bias = job_.router.selection_bias) {
      for_each([&](int i, int e) { keys_[i] = scores_[i] + bias[clamped(e)]; });
    } else if (spec_.routing.groups > 1) {
      for_each([&](int i, int /*e*/) { keys_[i] = scores_[i]; });
    }
    for_each([&](int i, int e) { keys_[i] = exists(e) ? fmaxf(keys_[i], -FLT_MAX) : kDropped; });
  }

  MOE4_HOST_DEVICE void post(const float* values) {
    Team::sync();
    for_each([&](int i, int e) {
      if (exists(e)) board_[e] = values[i];
    });
    Team::sync();
  }

  /// The sum of the group's two best keys, once they are posted.
  [[nodiscard]] MOE4_HOST_DEVICE float group_key(int group, int size) const {
    float first = kDropped;
    float second = kDropped;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      second = fmaxf(second, fminf(first, board_[e]));
      first = fmaxf(first, board_[e]);
    }
    return fmaxf(first + second, -FLT_MAX);
  }

  MOE4_HOST_DEVICE void drop_losing_groups() {
    const int groups = spec_.routing.groups;
    const int size = spec_.experts / groups;
    post(keys_);
    float keys[kGroupsEach];  // NOLINT(*-avoid-c-arrays): device code.
    for (int i = 0; i < kGroupsEach; ++i) {
      const int group = i * Team::kSize + Team::rank();
      keys[i] = group < groups ? group_key(group, size) : kDropped;
    }
    uint32_t winners = 0;
    for (int round = 0; round < spec_.routing.top_groups; ++round) {
      Candidate best{kDropped, 0};
      for (int i = 0; i < kGroupsEach; ++i) {
        const int group = i * Team::kSize + Team::rank();
        if ((winners >> group & 1) == 0 && keys[i] > best.key) best = {keys[i], group};
      }
      winners |= 1U << Team::best(best).index;
    }
    for_each([&](int i, int e) {
      if ((winners >> (clamped(e) / size) & 1) == 0) keys_[i] = kDropped;
    });
  }

  MOE4_HOST_DEVICE void choose() {
    for (int choice = 0; choice < spec_.top_k; ++choice) {
      const int winner = best_key().index;
      for_each([&](int i, int e) { keys_[i] = e == winner ? kDropped : keys_[i]; });
      if (choice % Team::kSize == Team::rank()) chosen(choice) = winner;
    }
  }

  MOE4_HOST_DEVICE void look_up(int64_t token_id) {
    const PackedRouter& router = job_.router;
    const bool known = token_id >= 0 && token_id < router.vocabulary;
    for (int choice = Team::rank(); choice < spec_.top_k; choice += Team::kSize) {
      chosen(choice) = known ? router.token_experts[token_id * spec_.top_k + choice] : -1;
    }
  }

  MOE4_HOST_DEVICE void weigh(int32_t* ids, float* weights) {
    post(scores_);
    float total = 0;
    for (int choice = Team::rank(); choice < spec_.top_k; choice += Team::kSize) {
      if (chosen(choice) >= 0) total += board_[chosen(choice)];
    }
    // The small term keeps a token whose scores all underflow finite.
    total = spec_.routing.renormalize ? Team::sum(total) + 1e-20F : 1;
    const float* expert_scale = job_.router.expert_scale;
    for (int choice = Team::rank(); choice < spec_.top_k; choice += Team::kSize) {
      const int id = chosen(choice);
      float weight = id >= 0 ? board_[id] / total * spec_.routing.scale : 0;
      if (id >= 0 && expert_scale != nullptr) weight *= expert_scale[id];
      ids[choice] = id;
      weights[choice] = weight;
    }
  }

  /// Each member of the team keeps the ids of its own choices.
  MOE4_HOST_DEVICE int& chosen(int choice) { return chosen_[choice / Team::kSize % kChoicesEach]; }

  const LayerSpec& spec_;
  const RoutingJob& job_;
  float* board_;
  // NOLINTBEGIN(*-avoid-c-arrays): device code.
  float scores_[Team::kExpertsEach];
  float keys_[Team::kExpertsEach];
  int chosen_[kChoicesEach] = {};
  // NOLINTEND(*-avoid-c-arrays)
};

/// Routes a token on the calling CPU thread.
void route_token(const LayerSpec& spec, const RoutingJob& job, int64_t token);

}  // namespace moe4
