#pragma once

#include "format/elements.hpp"

namespace moe4 {

/// Which local expert serves each (token, choice) of a call, and with what weight. Every id, count
/// and map entry is checked here, so that no kernel can index out of bounds.
struct Slots {
  static constexpr int kNone = -1;

  int tokens = 0;
  int top_k = 0;  ///< 1 in the masked layout.
  int experts = 0;
  int local_experts = 0;

  Matrix ids;
  Matrix weights;
  const int32_t* expert_map = nullptr;
  int first_expert = 0;

  Matrix counts;            ///< Present in the masked layout, which has no ids or weights.
  int rows_per_expert = 0;  ///< Of the masked layout.
  int first_row = 0;        ///< Where this chunk starts in the masked layout.

  [[nodiscard]] MOE4_HOST_DEVICE int size() const { return tokens * top_k; }

  /// In the masked layout, a token with no expert keeps its output; elsewhere it gets zeros.
  [[nodiscard]] MOE4_HOST_DEVICE bool masked() const { return rows_per_expert != 0; }

  /// A row of the packed weights, or kNone.
  [[nodiscard]] MOE4_HOST_DEVICE int expert(int token, int choice) const {
    if (masked()) {
      const int row = first_row + token;
      const int owner = row / rows_per_expert;
      return row % rows_per_expert < load_integer(counts, 0, owner) ? owner : kNone;
    }
    return expert_of_id(load_integer(ids, token, choice));
  }

  [[nodiscard]] MOE4_HOST_DEVICE int expert_of_id(int64_t id) const {
    if (id < 0 || id >= experts) return kNone;
    const int local = expert_map != nullptr ? expert_map[id] : static_cast<int>(id) - first_expert;
    return local >= 0 && local < local_experts ? local : kNone;
  }

  [[nodiscard]] MOE4_HOST_DEVICE float weight(int token, int choice) const {
    return masked() ? 1 : load_float(weights, token, choice);
  }
};

}  // namespace moe4
