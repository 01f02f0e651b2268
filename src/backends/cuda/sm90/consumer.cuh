// The warpgroups that decode and multiply. Weights are the register operand and tokens the shared
// one, so that each tile can use an instruction exactly as wide as it is.
#pragma once

#include "backends/cuda/epilogue.cuh"
#include "backends/cuda/sm90/block.cuh"
#include "backends/cuda/with_constant.hpp"

namespace moe4::cuda::sm90 {

template <class Block>
class Consumer {
 public:
  __device__ Consumer(Block& block, const TileParameters& p, int warp)
      : block_(block),
        call_(p.call),
        warp_(warp),
        debug_(p.debug),
        codes_offset_(opaque(threadIdx.x % kWarpgroupThreads * kUnitBytes)),
        scales_offset_(opaque(call_.layout.scales_offset(warp % kSlabStrips) +
                              call_.layout.lane_scale_offset(lane_index()))) {}

  __device__ __forceinline__ void run() {
    uint32_t results_parity = 1;
    block_.for_each_item([&](const Item& item, int queue_index) MOE4_INLINE {
      const bool down = uniform(item.down);
      const int width = uniform(item.tile.width());
      const MatrixLayout& matrix = down ? call_.layout.down : call_.layout.up;
      if (slab() < uniform(item.slabs)) {
        const RowFactors factors(item.expert, matrix, item.first_slab * kSlabStrips + warp_,
                                 lane_index());
        const bool scaled = Block::kFp8 || uniform(item.scaled(call_));
        Sums rows;
        // The width is part of the instruction, so each has a main loop of its own.
        with_constant<1, kGroups>(width / kTokenGroup, [&](auto groups) MOE4_INLINE {
          constexpr int kSums = 4 * decltype(groups)::value;
          float sums[kSums] = {};
          multiply(sums, matrix.chunks, down);
          const RowFactors first_factors = scaled ? factors.without_bias() : factors;
#pragma unroll
          for (int i = 0; i < kSums; ++i) rows[i] = first_factors.apply(i / 2 % 2, sums[i]);
        });
        if (scaled) scale_tokens(rows, width, block_.control.token_scales[queue_index], factors);
        block_.control.results_sent.wait(results_parity);
        with_finish(call_, down,
                    [&](auto finish) MOE4_INLINE { stage_results(finish, rows, width); });
        cutlass::arch::fence_view_async_shared();
      } else {
        pass_stages(matrix.chunks);
        block_.control.results_sent.wait(results_parity);
      }
      results_parity ^= 1;
      Block::arrive_as_warp(block_.control.results_staged);
    });
  }

 private:
  static constexpr int kGroups = Block::kTokens / kTokenGroup;
  static constexpr int kHalfSteps = Block::kFp8 ? 1 : 2;
  using Sums = float[Block::kTokens / 2];
  using Half = Fragments<kHalfSteps>;

  /// A lane's part of a tile of weights.
  struct Chunk {
    uint4 codes;
    uint32_t scales;  ///< For BF16.
    uint2 tables[2];  ///< For FP8.
  };

  __device__ __forceinline__ static int uniform(int value) {
    return __shfl_sync(kWholeWarp, value, 0);
  }

  __device__ __forceinline__ int slab() const { return warp_ / kSlabStrips; }

  /// Half a chunk is decoded while the tensor cores work on the half before it. Nothing is in
  /// flight where the loop repeats: the assembler would keep every width's sums alive if it were.
  template <int kSums>
  __device__ __forceinline__ void multiply(float (&sums)[kSums], int chunks, bool down) {
    constexpr int kWidth = 2 * kSums;
    const uint64_t form = describe_tokens(/*swizzled=*/!down, kWidth * kUnitBytes);
    const uint32_t step_units = down ? 2 * kWidth : 2;
    const uint32_t chunk_units = Block::kFp8 ? 2 * step_units : kWidth * kPanelUnits;
    const std::byte* tile;
    uint32_t first_unit;
    int stage_end;
    const auto enter_stage = [&] {
      block_.stage_full[stage_.index].wait(stage_.parity);
      if (!down && (debug_ & 1)) cutlass::arch::fence_view_async_shared();
      tile = block_.weights[stage_.index][slab()];
      first_unit = static_cast<uint32_t>(form) + unit_address(block_.tokens[stage_.index]);
      stage_end = max(chunks - Block::kStageChunks, 0);
    };
    const auto start = [&](Half& half, int first_step) MOE4_INLINE {
#pragma unroll
      for (Fragment& step : half.steps) pin(step.words);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kHalfSteps; ++i) {
        const uint64_t tokens = form >> 32 << 32 | (first_unit + (first_step + i) * step_units);
        multiply_async<Block::kFp8>(sums, half.steps[i], tokens);
      }
      cute::warpgroup_commit_batch();
    };

    enter_stage();
    Chunk chunk = load_chunk(tile);
    Half first = decode(chunk, chunk.codes.x, chunk.codes.y);
    pin(sums);
#pragma unroll 1
    do {
      start(first, 0);
      Half second = decode(chunk, chunk.codes.z, chunk.codes.w);
      start(second, kHalfSteps);

      --chunks;
      const int stage = stage_.index;
      const bool stage_ends = Block::kStageChunks == 1 || chunks == stage_end;
      if (stage_ends) {
        stage_.advance();
        if (chunks > 0) enter_stage();
      } else {
        tile += call_.layout.tile_bytes;
        first_unit += chunk_units;
      }
      chunk = load_chunk(tile);  // After the last chunk, this loads it again.
      cute::warpgroup_wait<1>();
      first = decode(chunk, chunk.codes.x, chunk.codes.y);
#pragma unroll
      for (Fragment& step : first.steps) pin(step.words);
      cute::warpgroup_wait<0>();
      if (stage_ends && lane_index() == 0) block_.stage_free[stage].arrive();
    } while (chunks > 0);
    pin(sums);
  }

  __device__ __forceinline__ Chunk load_chunk(const std::byte* tile) const {
    Chunk chunk{*reinterpret_cast<const uint4*>(tile + codes_offset_)};
    const uint32_t scale_bytes = *reinterpret_cast<const uint16_t*>(tile + scales_offset_);
    if constexpr (Block::kFp8) {
      chunk.tables[0] = block_.control.fp8_tables[scale_bytes & 0xFF];
      chunk.tables[1] = block_.control.fp8_tables[scale_bytes >> 8];
    } else {
      chunk.scales = call_.layout.scale_codec.decode(scale_bytes);
    }
    return chunk;
  }

  __device__ __forceinline__ static Half decode(const Chunk& chunk, uint32_t x, uint32_t y) {
    if constexpr (Block::kFp8) {
      return {decode_to_fp8(x, y, chunk.tables[0], chunk.tables[1])};
    } else {
      return decode_to_bf16<Block::kOrder>(x, y, chunk.scales);
    }
  }

  /// A warpgroup without a slab still frees each stage.
  __device__ __forceinline__ void pass_stages(int chunks) {
    for (int first = 0; first < chunks; first += Block::kStageChunks, stage_.advance()) {
      block_.stage_full[stage_.index].wait(stage_.parity);
      Block::arrive_as_warp(block_.stage_free[stage_.index]);
    }
  }

  /// Calls visit(group) for each group of tokens, and for up to three past the tile's width: a
  /// branch for each would keep their long chains of arithmetic from overlapping.
  template <class Visit>
  __device__ __forceinline__ static void for_each_group(int width, Visit visit) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group % 4 == 0 && group > 0 && group * kTokenGroup >= width) break;
      visit(group);
    }
  }

  __device__ __forceinline__ static void scale_tokens(Sums& rows, int width, const float* scales,
                                                      const RowFactors& factors) {
    for_each_group(width, [&](int group) MOE4_INLINE {
      const float2 pair = reinterpret_cast<const float2*>(scales)[group * 4 + lane_index() % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& value = rows[group * 4 + i];
        value = fmaf(value, i % 2 == 0 ? pair.x : pair.y, factors.bias[i / 2]);
      }
    });
  }

  template <class Finish>
  __device__ __forceinline__ void stage_results(const Finish& finish, const Sums& rows, int width) {
    const int lane = lane_index();
    const int unit = warp_ * Finish::kBlocks + lane / 8 % Finish::kBlocks;
    const uint32_t first = shared_address(block_.results) + Finish::offset(unit, lane % 8, width);
    for_each_group(width, [&](int group) MOE4_INLINE {
      store_transposed(first + group * Finish::kGroupStride, finish(&rows[group * 4]).blocks,
                       group * kTokenGroup < width);
    });
  }

  Block& block_;
  const TiledCall& call_;
  int warp_;
  int debug_;
  int codes_offset_;
  int scales_offset_;
  typename Block::StageCursor stage_;
};

}  // namespace moe4::cuda::sm90
