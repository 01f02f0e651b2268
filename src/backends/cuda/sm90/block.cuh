// What the warps of a Hopper block share: its shape, its work items and its shared memory.
#pragma once

#include "backends/cuda/sm90/hopper.cuh"
#include "backends/cuda/sm90/tiles.hpp"

namespace moe4::cuda::sm90 {

inline constexpr int kQueueDepth = 3;
inline constexpr int kGatherWarps = 2;

/// A run of slabs of one product, for one tile of tokens. Each consumer warpgroup takes a slab.
struct Item {
  const std::byte* expert;
  TokenTile tile;
  int tile_index;
  int first_slab;
  int slabs;  ///< 0 tells the block to stop.
  bool down;

  __device__ const MatrixLayout& matrix(const TiledCall& call) const {
    return down ? call.layout.down : call.layout.up;
  }

  /// Whether each token's sums have a scale of their own.
  __device__ bool scaled(const TiledCall& call) const {
    return call.fp8 || (call.weights_on_input && !down);
  }
};

template <int kShapeIndex>
struct Block {
  static constexpr TileShape kShape = kTileShapes[kShapeIndex];
  static constexpr int kSlabs = kShape.slabs;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kPanels = kShape.panels;
  static constexpr bool kFp8 = kShape.fp8;
  static constexpr CodeOrder kOrder = kShape.order;
  static constexpr int kPanelChunks = kFp8 ? 2 : 1;
  static constexpr int kStageChunks = kPanels * kPanelChunks;
  static constexpr int kConsumerWarps = kSlabs * kSlabStrips;
  static constexpr int kThreads = (kSlabs + 1) * kWarpgroupThreads;

  // The producer warpgroup hands over the registers that it can spare.
  static constexpr int kConsumerRegisters = kSlabs == 2    ? 216
                                            : kSlabs == 3  ? 152
                                            : kTokens > 96 ? 112
                                                           : 104;
  static constexpr int kProducerRegisters =
      65536 / kThreads / 8 * 8 * (kSlabs + 1) - kConsumerRegisters * kSlabs;

  using TokenStage = std::byte[kPanels * kTokens * kPanelBytes];
  using WeightStage = std::byte[kSlabs][kStageChunks * kMaxTileBytes];
  using Results = std::byte[kSlabs * kTokens * kSlabRows * 2];

  struct Control {
    uint2 fp8_tables[kFp8 ? 256 : 2];
    float token_scales[kQueueDepth][kTokens];
    Item items[kQueueDepth];
    Barrier item_posted[kQueueDepth];
    Barrier item_done[kQueueDepth];
    Barrier results_staged;
    Barrier results_sent;
  };

  static constexpr int kStages = (kSharedMemory - sizeof(Results) - sizeof(Control)) /
                                 (sizeof(TokenStage) + sizeof(WeightStage) + 2 * sizeof(Barrier));
  static_assert(kStages >= 3 && (!kFp8 || kPanels == 1));
  using StageCursor = RingCursor<kStages>;
  using ItemCursor = RingCursor<kQueueDepth>;

  alignas(1024) TokenStage tokens[kStages];  // The swizzle needs this alignment.
  Results results;
  WeightStage weights[kStages];
  Control control;
  Barrier stage_full[kStages];
  Barrier stage_free[kStages];

  __device__ void initialize(const TiledCall& call) {
    if (threadIdx.x < kStages) {
      stage_full[threadIdx.x].init(1 + kGatherWarps * kWarpSize);
      stage_free[threadIdx.x].init(kConsumerWarps);
    }
    if (threadIdx.x < kQueueDepth) {
      control.item_posted[threadIdx.x].init(1);
      control.item_done[threadIdx.x].init(kConsumerWarps + kGatherWarps + 1);
    }
    if (threadIdx.x == 0) {
      control.results_staged.init(kConsumerWarps);
      control.results_sent.init(1);
    }
    if (kFp8 && threadIdx.x < 256) {
      control.fp8_tables[threadIdx.x] = fp8_table(call.layout.scale_codec, threadIdx.x);
    }
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }

  /// Calls work(item, queue index) for each item that the scheduler posts, from a whole warp.
  template <class Work>
  __device__ __forceinline__ void for_each_item(Work work) {
    for (ItemCursor cursor;; cursor.advance()) {
      control.item_posted[cursor.index].wait(cursor.parity);
      const Item& item = control.items[cursor.index];
      if (item.slabs == 0) return;
      work(item, cursor.index);
      arrive_as_warp(control.item_done[cursor.index]);
    }
  }

  __device__ __forceinline__ static void arrive_as_warp(Barrier& barrier) {
    __syncwarp();
    if (lane_index() == 0) barrier.arrive();
  }
};

}  // namespace moe4::cuda::sm90
