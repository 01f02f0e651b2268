#pragma once

#include "backends/cuda/token_of_slot.hpp"
#include "backends/cuda/warp.cuh"
#include "layer/slots.hpp"

namespace moe4::cuda {

/// Slots, read by their index (token * top_k + choice), and several at once: asked one by one, each
/// load would wait for the one before.
class SlotReader : public Slots {
 public:
  explicit SlotReader(const Slots& slots) : Slots(slots), token_of(slots.top_k) {}

  TokenOfSlot token_of;

  __device__ __forceinline__ int choice_of(int slot) const { return slot - token_of(slot) * top_k; }

  __device__ __forceinline__ int expert_of(int slot) const {
    return expert(token_of(slot), choice_of(slot));
  }
  __device__ __forceinline__ float weight_of(int slot) const {
    return weight(token_of(slot), choice_of(slot));
  }

  /// Starts the first ids towards L2. This is safe even before they are written, and saves the
  /// address translation that would otherwise delay the first load.
  __device__ __forceinline__ void prefetch_ids() const {
    if (!masked() && threadIdx.x < size()) {
      prefetch_to_l2(ids.at(token_of(threadIdx.x), choice_of(threadIdx.x)));
    }
  }

  /// The experts of slots first, first + step, ...; those past `last` repeat its.
  template <int kCount>
  __device__ __forceinline__ void load_experts(int first, int step, int last,
                                               int (&found)[kCount]) const {
    const auto slot = [&](int i) { return min(first + i * step, last); };
    if (!masked() && ids.dtype == DType::i32) {
      load_ids<int32_t>(slot, found);
    } else if (!masked()) {
      load_ids<int64_t>(slot, found);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) found[i] = expert(slot(i), 0);
    }
  }

  /// A token's weights from choice `first` on. Those past the last choice repeat it.
  template <int kCount>
  __device__ __forceinline__ void load_weights(int token, int first, float (&found)[kCount]) const {
    const auto choice = [&](int i) { return min(first + i, top_k - 1); };
    if (!masked() && weights.dtype == DType::f32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) found[i] = read_element<float>(weights, token, choice(i));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) found[i] = weight(token, choice(i));
    }
  }

 private:
  template <class Id, class Slot, int kCount>
  __device__ __forceinline__ void load_ids(Slot slot, int (&found)[kCount]) const {
    Id loaded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      loaded[i] = read_element<Id>(ids, token_of(slot(i)), choice_of(slot(i)));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) found[i] = expert_of_id(loaded[i]);
  }
};

}  // namespace moe4::cuda
