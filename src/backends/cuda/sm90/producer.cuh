// The warps that move data for a Hopper block: the scheduler, the gatherers and the sender.
#pragma once

#include "backends/cuda/sm90/block.cuh"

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
  typename Block::StageCursor stage;
  for (typename Block::ItemCursor queue;; queue.advance(), ticket = take_ticket()) {
    ticket = __shfl_sync(kWholeWarp, ticket, 0);
    Item item{};
    if (schedule.has(ticket)) {
      const auto [tile, index, down] = schedule[ticket];
      item = {.tile = call.scratch.tiles[tile],
              .tile_index = tile,
              .first_slab = index * Block::kSlabs,
              .down = down};
      item.expert = call.packed + item.tile.expert * call.layout.expert_bytes;
      item.slabs = min(Block::kSlabs, item.matrix(call).slabs - item.first_slab);
    }
    block.control.item_done[queue.index].wait(queue.parity ^ 1);
    if (lane == 0) {
      block.control.items[queue.index] = item;
      block.control.item_posted[queue.index].arrive();
    }
    if (item.slabs == 0) return;

    const MatrixLayout& matrix = item.matrix(call);
    const int tile_bytes = call.layout.tile_bytes;
    const int slab_bytes = matrix.chunks * tile_bytes;
    const uint64_t policy = item.tile.shared ? ordinary_policy() : read_once_policy();
    const std::byte* weights = item.expert + call.layout.tile_offset(matrix, item.first_slab, 0);
    for (int chunk = 0; chunk < matrix.chunks; chunk += Block::kStageChunks, stage.advance()) {
      const int bytes = min(Block::kStageChunks, matrix.chunks - chunk) * tile_bytes;
      Barrier& full = block.stage_full[stage.index];
      block.stage_free[stage.index].wait(stage.parity ^ 1);
      if (cute::elect_one_sync()) {
        full.arrive_and_expect_tx(item.slabs * bytes);
#pragma unroll
        for (int slab = 0; slab < Block::kSlabs; ++slab) {
          if (slab >= item.slabs) break;
          load_bulk(block.weights[stage.index][slab], weights + slab * slab_bytes, bytes, full,
                    policy);
        }
      }
      weights += bytes;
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
    block_.for_each_item([&](const Item& item, int queue_index) MOE4_INLINE {
      if (item.down) {
        load_intermediate(item, queue_index);
      } else {
        gather_inputs(item, queue_index);
      }
    });
  }

 private:
  /// Rows of x come 16 bytes a thread, since a bulk copy can neither gather nor swizzle.
  __device__ __forceinline__ void gather_inputs(const Item& item, int queue_index) {
    static_assert(kGatherWarps * kWarpSize == kTokenGroup * kPanelUnits);
    constexpr int kGroups = Block::kTokens / kTokenGroup;
    const int row = (warp_ * kWarpSize + lane_index()) / kPanelUnits;
    const int unit = lane_index() % kPanelUnits;
    const int tokens = item.tile.tokens;
    const int* row_tokens = call_.scratch.row_tokens + item.tile.first_row + row;
    // A chunk has at most 2^15 tokens, so two fit in a register.
    uint32_t token_pairs[ceil_div(kGroups, 2)];
#pragma unroll
    for (int group = 0; group < kGroups; group += 2) {
      const auto token_of = [&](int g) {
        return g * kTokenGroup + row < tokens ? row_tokens[g * kTokenGroup] : 0;
      };
      token_pairs[group / 2] = token_of(group) | token_of(group + 1) << 16;
    }

    const int panels = ceil_div(call_.layout.up.chunks, Block::kPanelChunks);
    const int panel_stride = item.tile.width() * kPanelBytes;
    const uint32_t pitch = call_.scratch.input_pitch;
    const std::byte* source = call_.scratch.inputs + unit * kUnitBytes;
    for (int first = 0; first < panels; first += Block::kPanels, stage_.advance()) {
      block_.stage_free[stage_.index].wait(stage_.parity ^ 1);
      if (first == 0) load_token_scales(item, call_.scratch.up_scales, queue_index);
      uint32_t to = shared_address(block_.tokens[stage_.index]) + row * kPanelBytes +
                    (unit ^ row) * kUnitBytes;
#pragma unroll
      for (int panel = 0; panel < Block::kPanels; ++panel) {
        if (first + panel >= panels) break;
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          uint32_t pair = token_pairs[group / 2];
          asm volatile("" : "+r"(pair));  // Otherwise every address gets two registers of its own.
          const uint32_t token = group % 2 == 0 ? pair & 0xFFFF : pair >> 16;
          if (group * kTokenGroup + row < tokens) {
            copy_unit_async(to + group * kTokenGroup * kPanelBytes,
                            source + uint64_t{token} * pitch);
          }
        }
        to += panel_stride;
        source += kPanelBytes;
      }
      ptx::cp_async_mbarrier_arrive_noinc(handle_of(block_.stage_full[stage_.index]));
    }
  }

  /// The up product wrote the intermediate just as the tensor cores read it.
  __device__ __forceinline__ void load_intermediate(const Item& item, int queue_index) {
    const int first_row = item.tile.first_row;
    const std::byte* source =
        Block::kFp8 ? call_.quantized_of(first_row) : call_.intermediate_of(first_row);
    const int chunk_bytes = item.tile.width() * kPanelBytes / Block::kPanelChunks;
    const int chunks = call_.layout.down.chunks;
    if (warp_ == 0 && p_.products == Products::both) {
      const DeviceCounter finished(call_.scratch.finished_slabs[item.tile_index]);
      while (finished.load(::cuda::memory_order_acquire) < call_.layout.up.slabs) __nanosleep(32);
      ptx::fence_proxy_async(ptx::space_global);
    }
    for (int chunk = 0; chunk < chunks; chunk += Block::kStageChunks, stage_.advance()) {
      const int bytes = min(Block::kStageChunks, chunks - chunk) * chunk_bytes;
      Barrier& full = block_.stage_full[stage_.index];
      block_.stage_free[stage_.index].wait(stage_.parity ^ 1);
      if (chunk == 0) load_token_scales(item, call_.scratch.down_scales, queue_index);
      if (cute::elect_one_sync()) {
        if (warp_ == 0) {
          full.expect_transaction(bytes);
          load_bulk(block_.tokens[stage_.index], source, bytes, full, ordinary_policy());
        }
        static_cast<void>(ptx::mbarrier_arrive(handle_of(full), kWarpSize));
      }
      source += bytes;
    }
  }

  /// They arrive with the item's first stage.
  __device__ __forceinline__ void load_token_scales(const Item& item, const float* scales,
                                                    int queue_index) {
    if (warp_ != 0 || !item.scaled(call_)) return;
    if (cute::elect_one_sync()) {
      const int bytes = item.tile.width() * sizeof(float);
      Barrier& full = block_.stage_full[stage_.index];
      full.expect_transaction(bytes);
      load_bulk(block_.control.token_scales[queue_index], scales + item.tile.first_row, bytes, full,
                ordinary_policy());
    }
    __syncwarp();
  }

  Block& block_;
  const TileParameters& p_;
  const TiledCall& call_;
  int warp_;
  typename Block::StageCursor stage_;
};

/// Writes each item's staged results out, so that the consumers never wait for global memory.
template <class Block>
__device__ void send_results(Block& block, const TileParameters& p) {
  const TiledCall& call = p.call;
  uint32_t parity = 0;
  block.for_each_item([&](const Item& item, int /*queue_index*/) {
    const int features = item.down || !call.layout.gated ? kSlabRows : kSlabRows / 2;
    const int slab_bytes = item.tile.width() * features * 2;
    const int first_row = item.tile.first_row;
    std::byte* to = (item.down ? call.results_of(first_row) : call.intermediate_of(first_row)) +
                    item.first_slab * slab_bytes;
    block.control.results_staged.wait(parity);
    parity ^= 1;
    if (lane_index() != 0) return;
    ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, to, block.results,
                       item.slabs * slab_bytes);
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    block.control.results_sent.arrive();
    if (item.down || p.products != Products::both) return;
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
    ptx::fence_proxy_async(ptx::space_global);
    DeviceCounter(call.scratch.finished_slabs[item.tile_index])
        .fetch_add(item.slabs, ::cuda::memory_order_release);
  });
  ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
}

}  // namespace moe4::cuda::sm90
