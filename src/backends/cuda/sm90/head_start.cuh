// Memory would idle until the sort has ended. So block b guesses item b from the ids, and starts
// its first weights towards L2. A wrong guess costs only time.
#pragma once

#include "backends/cuda/sm90/block.cuh"

namespace moe4::cuda::sm90 {

/// Marks the experts that the batch's first slots chose, a slot for each thread.
__device__ __forceinline__ void mark_experts(const TileParameters& p, ExpertSet& chosen) {
  const int slot = min(static_cast<int>(threadIdx.x), p.slots.size() - 1);
  const int token = p.call.token_of(slot);
  const int expert = p.slots.expert(token, slot - token * p.slots.top_k);
  if (threadIdx.x < kWarpSize) chosen[threadIdx.x] = 0;
  __syncthreads();
  if (expert != Slots::kNone && slot == threadIdx.x) {
    atomicOr(&chosen[expert / kWarpSize], 1U << expert % kWarpSize);
  }
  __syncthreads();
}

/// The marked expert that has `rank` others below it, or kNone. A whole warp asks.
__device__ __forceinline__ int marked_expert(const ExpertSet& chosen, int experts, int rank) {
#pragma unroll 1
  for (int first = 0; first < experts; first += kWarpSize) {
    const uint32_t word = chosen[first / kWarpSize];
    const int up_to_own = __popc(word << (kWarpSize - 1 - lane_index()));
    const uint32_t reached = __ballot_sync(kWholeWarp, up_to_own > rank);
    if (reached != 0) return first + __ffs(reached) - 1;
    rank -= __popc(word);
  }
  return Slots::kNone;
}

template <class Block>
__device__ __forceinline__ void prefetch_first_item(Block& block, const TileParameters& p) {
  if (p.prefetch_chunks == 0) return;
  mark_experts(p, block.rest.chosen_experts);
  if (warp_index() != 1) return;  // The first has barriers to initialise.

  const PackedLayout& layout = p.call.layout;
  const int items = ceil_div(layout.up.slabs, Block::kSlabs);
  const int expert =
      marked_expert(block.rest.chosen_experts, p.slots.local_experts, blockIdx.x / items);
  const int first_slab = blockIdx.x % items * Block::kSlabs;
  const int chunk = lane_index();
  if (expert == Slots::kNone || chunk >= min(p.prefetch_chunks, layout.up.chunks)) return;
  prefetch_bulk(p.call.packed + expert * layout.expert_bytes +
                    layout.tile_offset(layout.up, first_slab, chunk),
                min(Block::kSlabs, layout.up.slabs - first_slab) * layout.tile_bytes);
}

}  // namespace moe4::cuda::sm90
