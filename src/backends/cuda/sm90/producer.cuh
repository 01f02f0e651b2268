// The warps that move data for a Hopper block: the scheduler, the gatherers and the sender.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "backends/cuda/sm90/block.cuh"
#include "backends/cuda/with_constant.hpp"

namespace moe4::cuda::sm90 {

using DeviceCounter = ::cuda::atomic_ref<int, ::cuda::thread_scope_device>;

/// The order of all items. A tile's down items come `lag` tiles after its up items: late enough
/// that they seldom wait, and soon enough that the intermediate is still in L2.
class Schedule {
 public:
  __device__ Schedule(const TileParameters& p, int slabs_per_item)
      : tiles_(p.call.scratch.counters->tile_count),
        lag_(min(p.lag, tiles_)),
        ups_(p.products == Products::down ? 0 : ceil_div(p.call.layout.up.slabs, slabs_per_item)),
        downs_(p.products == Products::up ? 0
                                          : ceil_div(p.call.layout.down.slabs, slabs_per_item)) {}

  struct Entry {
    int tile;
    int index;  ///< Among the tile's items of this product.
    bool down;
  };

  __device__ bool has(int ticket) const { return ticket < tiles_ * (ups_ + downs_); }

  __device__ Entry operator[](int ticket) const {
    if (ticket < lag_ * ups_) return {ticket / ups_, ticket % ups_, false};
    ticket -= lag_ * ups_;
    const int both = ups_ + downs_;
    if (ticket < (tiles_ - lag_) * both) {
      const int index = ticket % both;
      return index < ups_ ? Entry{lag_ + ticket / both, index, false}
                          : Entry{ticket / both, index - ups_, true};
    }
    ticket -= (tiles_ - lag_) * both;
    return {tiles_ - lag_ + ticket / downs_, ticket % downs_, true};
  }

 private:
  int tiles_;
  int lag_;
  int ups_;
  int downs_;
};

/// A short item would be over before its consumers could load these from memory.
__device__ __forceinline__ void prefetch_row_factors(const Item& item, const MatrixLayout& matrix) {
  const int64_t floats = lane_index() % 2 == 0 ? matrix.row_scales : matrix.biases;
  const int row = lane_index() / 2 * kStripRows;
  if (floats == 0 || row >= item.slabs * kSlabRows) return;
  prefetch_to_l2(item.expert + floats + (item.first_slab * kSlabRows + row) * sizeof(float));
}

/// Calls near_end() once, soon enough to hide the latency of taking a ticket and late enough not to
/// hoard work.
template <class Block, class NearEnd>
__device__ __forceinline__ void load_weights(Block& block, typename Block::StageCursor& cursor,
                                             const TiledCall& call, const Item& item,
                                             NearEnd near_end) {
  constexpr int kLeadChunks = 4;
  const MatrixLayout& matrix = item.matrix(call);
  const uint32_t bytes = item.slabs * call.layout.tile_bytes;
  const uint32_t stride = matrix.slabs * call.layout.tile_bytes;
  const uint64_t policy = item.tile.shared ? ordinary_policy() : read_once_policy();
  const std::byte* weights = item.expert + call.layout.tile_offset(matrix, item.first_slab, 0);
#pragma unroll 1
  for (int left = matrix.chunks; left > 0; cursor.advance()) {
    const int chunks = min(left, Block::kStageChunks);
    auto& stage = cursor.in(block.stages);
    stage.free.wait(cursor.parity ^ 1);
    if (cute::elect_one_sync()) {
      stage.full.arrive_and_expect_tx(chunks * bytes);
#pragma unroll
      for (int i = 0; i < Block::kStageChunks; ++i) {
        if (i < chunks)
          load_bulk(stage.weights[i], weights + i * stride, bytes, stage.full, policy);
      }
    }
    weights += chunks * stride;
    if (left - chunks < kLeadChunks && (left >= kLeadChunks || left == matrix.chunks)) near_end();
    left -= chunks;
  }
}

/// Takes tickets, posts their items and loads their weights. An item waits only for items with
/// earlier tickets, which running blocks hold, so the grid need not all be resident.
template <class Block>
__device__ void schedule_and_load_weights(Block& block, const TileParameters& p) {
  const TiledCall& call = p.call;
  const int lane = lane_index();
  int* tickets = &call.scratch.counters->next_ticket[static_cast<int>(p.products)];
  const auto take_ticket = [&] { return lane == 0 ? atomicAdd(tickets, 1) : 0; };

  int ticket = take_ticket();
  const Schedule schedule(p, Block::kSlabs);
  typename Block::StageCursor cursor;
  for (typename Block::QueueCursor queue;; queue.advance()) {
    ticket = __shfl_sync(kWholeWarp, ticket, 0);
    Item item{};
    if (schedule.has(ticket)) {
      const auto [tile, index, down] = schedule[ticket];
      item = {.tile = call.scratch.tiles[tile],
              .tile_index = tile,
              .first_slab = index * Block::kSlabs,
              .down = down};
      item.expert = call.packed + item.tile.expert * call.layout.expert_bytes;
      const MatrixLayout& matrix = item.matrix(call);
      item.slabs = min(Block::kSlabs, matrix.slabs - item.first_slab);
      if (Block::kFp8 && matrix.two_terms != 0) {
        const std::byte* flags = item.expert + matrix.two_terms + item.first_slab;
        item.two_terms =
            __ballot_sync(kWholeWarp, lane < item.slabs && flags[lane] != std::byte{0});
      }
    }
    auto& slot = queue.in(block.rest.queue);
    slot.done.wait(queue.parity ^ 1);
    if (lane == 0) {
      slot.item = item;
      slot.posted.arrive();
    }
    if (item.slabs == 0) return;

    prefetch_row_factors(item, item.matrix(call));
    for (int passes = Block::passes(item); passes > 0; --passes) {
      load_weights(block, cursor, call, item, [&] {
        if (passes == 1) ticket = take_ticket();
      });
    }
  }
}

/// Loads the tokens of each item. A gatherer warp counts as 32 arrivals on a stage.
template <class Block>
class Gatherer {
 public:
  __device__ Gatherer(Block& block, const TileParameters& p, int warp)
      : block_(block), p_(p), call_(p.call), warp_(warp) {}

  __device__ __forceinline__ void run() {
    block_.for_each_item([&](const Item& item, float* token_scales) MOE4_INLINE {

#pragma unroll 1
      for (int pass = 0; pass < Block::passes(item); ++pass) {
        float* scales = pass == 0 && item.scaled(call_) ? token_scales : nullptr;
        if (item.down) {
          load_intermediate(item, scales);
        } else {
          gather_inputs(item, scales);
        }
      }
    });
  }

 private:
  static constexpr int kThreads = kGatherWarps * kWarpSize;
  static constexpr int kGroups = Block::kTokens / kTokenGroup;
  static constexpr int kGroupStep = kGroups > 12 ? 2 : 1;  // Fewer loops keep the build short.
  static_assert(kThreads == kTokenGroup * kPanelUnits);

  /// Rows of x come 16 bytes a thread, since a bulk copy can neither gather nor swizzle.
  __device__ __forceinline__ void gather_inputs(const Item& item, float* token_scales) {
    const int thread = warp_ * kWarpSize + lane_index();
    const int row = thread / kPanelUnits;
    const int unit = thread % kPanelUnits;
    const int tokens = __shfl_sync(kWholeWarp, item.tile.tokens, 0);
    const int* slots = call_.scratch.row_slots + item.tile.first_row;
    if (token_scales != nullptr) {  // They arrive with the first stage.
#pragma unroll 1
      for (int i = thread; i < tokens; i += kThreads) {
        __pipeline_memcpy_async(token_scales + i, call_.scratch.up_scales + slots[i],
                                sizeof(float));
      }
    }
    // A lone warp takes many cycles an instruction, so each width has a loop without branches.
    with_constant<1, kGroups / kGroupStep>(
        ceil_div(tokens, kGroupStep * kTokenGroup), [&](auto steps) MOE4_INLINE {
          const std::byte* rows[steps * kGroupStep];
#pragma unroll
          for (int group = 0; group < steps * kGroupStep; ++group) {
            const uint32_t token =
                call_.token_of(slots[min(group * kTokenGroup + row, tokens - 1)]);
            rows[group] =
                call_.scratch.inputs + (token * call_.scratch.input_pitch + unit * kUnitBytes);
          }
          gather_stages(rows, row * kPanelBytes + (unit ^ row) * kUnitBytes);
        });
  }

  /// Each row keeps its address in registers, and several stages go by before that must move:
  /// arithmetic has to wait while the tensor cores use the register file.
  template <int kRows>
  __device__ __forceinline__ void gather_stages(const std::byte* (&rows)[kRows],
                                                uint32_t own_offset) {
    constexpr int kStagesAtOnce = Block::kPanels == 1 ? 4 : 1;
    int left = call_.layout.up.chunks;
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int i = 0; i < kStagesAtOnce; ++i) {
        const int chunks = min(left, Block::kStageChunks);
        auto& stage = cursor_.in(block_.stages);
        const uint32_t to = shared_address(stage.tokens) + own_offset;
        stage.free.wait(cursor_.parity ^ 1);
#pragma unroll
        for (int panel = 0; panel < Block::kPanels; ++panel) {
          if (panel > 0 && chunks == 1) break;
#pragma unroll
          for (int group = 0; group < kRows; ++group) {
            copy_unit_async(to + (panel * Block::kTokens + group * kTokenGroup) * kPanelBytes,
                            rows[group] + (i + panel) * kPanelBytes);
          }
        }
        // As in CUTLASS's cp.async main loops, the barrier alone hands the bytes to the tensor
        // cores.
        ptx::cp_async_mbarrier_arrive_noinc(handle_of(stage.full));
        cursor_.advance();
        left -= chunks;
        if (left == 0) return;
      }
#pragma unroll
      for (const std::byte*& address : rows) {
        address += kStagesAtOnce * Block::kPanels * kPanelBytes;
        asm volatile("" : "+l"(address));  // Otherwise each copy would add a shared offset instead.
      }
    }
  }

  /// The up product wrote the intermediate just as the tensor cores read it.
  __device__ __forceinline__ void load_intermediate(const Item& item, float* token_scales) {
    const int first_row = item.tile.first_row;
    const int width = item.tile.width();
    const std::byte* source =
        Block::kFp8 ? call_.quantized_of(first_row) : call_.intermediate_of(first_row);
    if (warp_ == 0 && p_.products == Products::both) {
      const DeviceCounter finished(call_.scratch.finished_slabs[item.tile_index]);
      while (finished.load(::cuda::memory_order_acquire) < call_.layout.up.slabs) __nanosleep(32);
      ptx::fence_proxy_async(ptx::space_global);
    }

#pragma unroll 1
    for (int left = call_.layout.down.chunks; left > 0; cursor_.advance()) {
      const int chunks = min(left, Block::kStageChunks);
      const int bytes = chunks * width * kPanelBytes / Block::kPanelChunks;
      auto& stage = cursor_.in(block_.stages);
      const auto load = [&](void* to, const void* from, int count) {
        stage.full.expect_transaction(count);
        load_bulk(to, from, count, stage.full, ordinary_policy());
      };
      stage.free.wait(cursor_.parity ^ 1);
      if (cute::elect_one_sync()) {
        if (warp_ == 0) {
          load(stage.tokens, source, bytes);
        } else if (token_scales != nullptr && left == call_.layout.down.chunks) {
          load(token_scales, call_.scratch.down_scales + first_row, width * sizeof(float));
        }
        static_cast<void>(ptx::mbarrier_arrive(handle_of(stage.full), kWarpSize));
      }
      source += bytes;
      left -= chunks;
    }
  }

  Block& block_;
  const TileParameters& p_;
  const TiledCall& call_;
  int warp_;
  typename Block::StageCursor cursor_;
};

/// Writes each item's staged results out, so that the consumers never wait for global memory.
template <class Block>
__device__ void send_results(Block& block, const TileParameters& p) {
  const TiledCall& call = p.call;
  uint32_t parity = 0;
  block.for_each_item([&](const Item& item, float* /*token_scales*/) {
    const int features = item.down || !call.layout.gated ? kSlabRows : kSlabRows / 2;
    const int slab_bytes = item.tile.width() * features * 2;
    const int first_row = item.tile.first_row;
    std::byte* to = (item.down ? call.results_of(first_row) : call.intermediate_of(first_row)) +
                    item.first_slab * slab_bytes;
    block.rest.results_staged.wait(parity);
    parity ^= 1;
    if (lane_index() != 0) return;
    ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, to, block.rest.results,
                       item.slabs * slab_bytes);
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    block.rest.results_sent.arrive();
    if (item.down || p.products != Products::both) return;
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
    ptx::fence_proxy_async(ptx::space_global);
    DeviceCounter(call.scratch.finished_slabs[item.tile_index])
        .fetch_add(item.slabs, ::cuda::memory_order_release);
  });
  ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
}

}  // namespace moe4::cuda::sm90
