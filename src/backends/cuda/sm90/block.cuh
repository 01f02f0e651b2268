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
  int slabs;          ///< 0 tells the block to stop.
  uint8_t two_terms;  ///< A bit for each slab, as MatrixLayout::two_terms says.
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
  static constexpr int kConsumerRegisters = kSlabs == 2 ? 200 : kSlabs == 3 ? 144 : 104;
  static constexpr int kProducerRegisters =
      65536 / kThreads / 8 * 8 * (kSlabs + 1) - kConsumerRegisters * kSlabs;

  struct alignas(1024) Stage {  // The swizzle needs this alignment.
    std::byte tokens[kPanels * kTokens * kPanelBytes];
    std::byte weights[kStageChunks][kSlabs * kMaxTileBytes];
    Barrier full;
    Barrier free;
  };

  struct alignas(16) QueueSlot {
    float token_scales[kTokens];
    Item item;
    Barrier posted;
    Barrier done;
  };

  struct Rest {
    alignas(128) std::byte results[kSlabs * kTokens * kSlabRows * 2];
    alignas(16) uint2 fp8_tables[2][kFp8 ? 256 : 1];  ///< By term and scale.
    QueueSlot queue[kQueueDepth];
    Barrier results_staged;
    Barrier results_sent;
  };

  static constexpr int kStages = (kSharedMemory - sizeof(Rest)) / sizeof(Stage);
  static_assert(kStages >= 3);
  static_assert(kStageChunks <= 2, "the consumers expect a short last stage to hold one chunk");
  using StageCursor = RingCursor<Stage, kStages>;
  using QueueCursor = RingCursor<QueueSlot, kQueueDepth>;

  Stage stages[kStages];
  Rest rest;

  /// How many times an item goes through its chunks.
  __device__ __forceinline__ static int passes(const Item& item) {
    return kFp8 && item.two_terms != 0 ? 2 : 1;
  }

  __device__ void initialize(const TiledCall& call) {
    if (threadIdx.x == 0) {
      for (Stage& stage : stages) {
        stage.full.init(1 + kGatherWarps * kWarpSize);
        stage.free.init(kConsumerWarps);
      }
      for (QueueSlot& slot : rest.queue) {
        slot.posted.init(1);
        slot.done.init(kConsumerWarps + kGatherWarps + 1);
      }
      rest.results_staged.init(kConsumerWarps);
      rest.results_sent.init(1);
    }
    for (int i = threadIdx.x; kFp8 && i < 2 * 256; i += kThreads) {
      rest.fp8_tables[i / 256][i % 256] = fp8_table(call.layout.scale_codec, i % 256, i / 256);
    }
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }

  /// Calls work(item, token scales) for each item that the scheduler posts, from a whole warp.
  template <class Work>
  __device__ __forceinline__ void for_each_item(Work work) {
    for (QueueCursor cursor;; cursor.advance()) {
      QueueSlot& slot = cursor.in(rest.queue);
      slot.posted.wait(cursor.parity);
      if (slot.item.slabs == 0) return;
      work(slot.item, slot.token_scales);
      arrive_as_warp(slot.done);
    }
  }

  __device__ __forceinline__ static void arrive_as_warp(Barrier& barrier) {
    __syncwarp();
    if (lane_index() == 0) barrier.arrive();
  }
};

}  // namespace moe4::cuda::sm90
