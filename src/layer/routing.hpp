// The routing rules, for every backend: from one token's logits to its ids and weights.
#pragma once

#include <cfloat>

#include "format/elements.hpp"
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

/// The threads that route one token together. This is the CPU's; a GPU's is a warp.
struct OneThread {
  static constexpr int kSize = 1;
  static int rank() { return 0; }
  static void sync() {}
  static float sum(float value) { return value; }
  static Candidate best(Candidate candidate) { return candidate; }
};

/// Routes one token. `logits` and `keys` hold one float for each expert and are overwritten.
template <class Team>
class TokenRouter {
 public:
  MOE4_HOST_DEVICE TokenRouter(const LayerSpec& spec, const PackedRouter& router, float* logits,
                               float* keys)
      : spec_(spec), router_(router), scores_(logits), keys_(keys) {}

  /// `token_id` matters only to a hash-routed layer.
  MOE4_HOST_DEVICE void route(int64_t token_id, int32_t* ids, float* weights) {
    score();
    if (router_.token_experts != nullptr) {
      look_up(token_id, ids);
    } else {
      if (spec_.routing.top_groups < spec_.routing.groups) drop_losing_groups();
      choose(ids);
    }
    Team::sync();
    weigh(ids, weights);
  }

 private:
  // Live keys are at least -FLT_MAX, so a NaN or -inf logit still gives distinct, valid ids.
  static constexpr float kDropped = -INFINITY;

  MOE4_HOST_DEVICE Candidate best_of(const float* values) const {
    Candidate best{kDropped, spec_.experts - 1};
    for (int e = Team::rank(); e < spec_.experts; e += Team::kSize) {
      if (values[e] > best.key) best = {values[e], e};
    }
    return Team::best(best);
  }

  MOE4_HOST_DEVICE void score() {
    const Scoring scoring = spec_.routing.scoring;
    float peak = 0;
    float total = 0;
    if (scoring == Scoring::softmax) {
      peak = best_of(scores_).key;
      for (int e = Team::rank(); e < spec_.experts; e += Team::kSize) {
        total += expf(scores_[e] - peak);
      }
      total = Team::sum(total);
    }
    for (int e = Team::rank(); e < spec_.experts; e += Team::kSize) {
      const float logit = scores_[e];
      if (scoring == Scoring::softmax) {
        scores_[e] = expf(logit - peak) / total;
      } else if (scoring == Scoring::sigmoid) {
        scores_[e] = 1 / (1 + expf(-logit));
      } else {
        scores_[e] = sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
      }
      // Scores saturate, so the logits rank better where they give the same order.
      float key = spec_.routing.groups > 1 ? scores_[e] : logit;
      if (router_.selection_bias != nullptr) key = scores_[e] + router_.selection_bias[e];
      keys_[e] = fmaxf(key, -FLT_MAX);
    }
    Team::sync();
  }

  MOE4_HOST_DEVICE float group_key(int group, int size) const {
    float first = kDropped;
    float second = kDropped;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      second = fmaxf(second, fminf(first, keys_[e]));
      first = fmaxf(first, keys_[e]);
    }
    return fmaxf(first + second, -FLT_MAX);
  }

  MOE4_HOST_DEVICE void drop_losing_groups() {
    const int groups = spec_.routing.groups;
    const int size = spec_.experts / groups;
    constexpr int kEach = kMaxGroups / Team::kSize;
    float keys[kEach];  // NOLINT(*-avoid-c-arrays): device code.
    for (int i = 0; i < kEach; ++i) {
      const int group = i * Team::kSize + Team::rank();
      keys[i] = group < groups ? group_key(group, size) : kDropped;
    }
    uint32_t winners = 0;
    for (int round = 0; round < spec_.routing.top_groups; ++round) {
      Candidate best{kDropped, 0};
      for (int i = 0; i < kEach; ++i) {
        const int group = i * Team::kSize + Team::rank();
        if ((winners >> group & 1) == 0 && keys[i] > best.key) best = {keys[i], group};
      }
      winners |= 1U << Team::best(best).index;
    }
    Team::sync();
    for (int e = Team::rank(); e < spec_.experts; e += Team::kSize) {
      if ((winners >> (e / size) & 1) == 0) keys_[e] = kDropped;
    }
  }

  MOE4_HOST_DEVICE void choose(int32_t* ids) {
    for (int choice = 0; choice < spec_.top_k; ++choice) {
      const int winner = best_of(keys_).index;
      if (winner % Team::kSize == Team::rank()) {
        keys_[winner] = kDropped;
        ids[choice] = winner;
      }
    }
  }

  MOE4_HOST_DEVICE void look_up(int64_t token_id, int32_t* ids) const {
    const bool known = token_id >= 0 && token_id < router_.vocabulary;
    for (int choice = Team::rank(); choice < spec_.top_k; choice += Team::kSize) {
      ids[choice] = known ? router_.token_experts[token_id * spec_.top_k + choice] : -1;
    }
  }

  MOE4_HOST_DEVICE void weigh(const int32_t* ids, float* weights) const {
    float total = 0;
    for (int choice = Team::rank(); choice < spec_.top_k; choice += Team::kSize) {
      if (ids[choice] >= 0) total += scores_[ids[choice]];
    }
    // The small term keeps a token whose scores all underflow finite.
    total = spec_.routing.renormalize ? Team::sum(total) + 1e-20F : 1;
    for (int choice = Team::rank(); choice < spec_.top_k; choice += Team::kSize) {
      const int id = ids[choice];
      float weight = id >= 0 ? scores_[id] / total * spec_.routing.scale : 0;
      if (id >= 0 && router_.expert_scale != nullptr) weight *= router_.expert_scale[id];
      weights[choice] = weight;
    }
  }

  const LayerSpec& spec_;
  const PackedRouter& router_;
  float* scores_;
  float* keys_;
};

/// Routes a token from the caller's logits, or else from those already computed in `job.logits`.
/// `scores` and `keys` are the team's scratch, of one float for each expert.
template <class Team>
MOE4_HOST_DEVICE void route_token(const LayerSpec& spec, const RoutingJob& job, int64_t token,
                                  float* scores, float* keys) {
  const RouterInput& input = job.input;
  for (int e = Team::rank(); e < spec.experts; e += Team::kSize) {
    scores[e] = input.logits.present() ? load_float(input.logits, token, e)
                                       : job.logits[token * spec.experts + e];
  }
  const int64_t token_id = input.token_ids.present() ? load_integer(input.token_ids, token, 0) : -1;
  TokenRouter<Team>(spec, job.router, scores, keys)
      .route(token_id, job.ids + token * spec.top_k, job.weights + token * spec.top_k);
}

}  // namespace moe4
