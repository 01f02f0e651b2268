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
        codes_offset_(opaque(slab() * call_.layout.tile_bytes +
                             threadIdx.x % kWarpgroupThreads * kUnitBytes)),
        scales_offset_(opaque(slab() * call_.layout.tile_bytes +
                              call_.layout.scales_offset(warp % kSlabStrips) +
                              call_.layout.lane_scale_offset(lane_index()))) {}

  __device__ __forceinline__ void run() {
    uint32_t results_parity = 1;
    block_.for_each_item([&](const Item& item, const float* token_scales) MOE4_INLINE {
      const bool down = uniform(item.down);
      const int width = uniform(item.tile.width());
      const MatrixLayout& matrix = down ? call_.layout.down : call_.layout.up;
      const int terms = slab() >= uniform(item.slabs) ? 0
                        : Block::kFp8                 ? 1 + (uniform(item.two_terms) >> slab() & 1)
                                                      : 1;
      if (terms > 0) {
        const RowFactors factors(item.expert, matrix, item.first_slab * kSlabStrips + warp_,
                                 lane_index());
        const bool scaled = Block::kFp8 || uniform(item.scaled(call_));
        const TokenSteps steps(block_, width, down);
        Sums rows;
        // The width is part of the instruction, so each has a main loop of its own.
        with_constant<1, kGroups>(width / kTokenGroup, [&](auto groups) MOE4_INLINE {
          constexpr int kSums = 4 * decltype(groups)::value;
          float sums[kSums] = {};

          term_ = 0;
#pragma unroll 1
          do {
            multiply(sums, steps, matrix.chunks);
          } while (Block::kFp8 && ++term_ < terms);
          const RowFactors first_factors = scaled ? factors.without_bias() : factors;
#pragma unroll
          for (int i = 0; i < kSums; ++i) rows[i] = first_factors.apply(i / 2 % 2, sums[i]);
        });
        if (scaled) scale_tokens(rows, width, token_scales, factors);
        block_.rest.results_sent.wait(results_parity);
        with_finish(call_, down,
                    [&](auto finish) MOE4_INLINE { stage_results(finish, rows, width); });
        cutlass::arch::fence_view_async_shared();
      } else {
        block_.rest.results_sent.wait(results_parity);
      }
      for (int pass = terms; pass < Block::passes(item); ++pass) pass_stages(matrix.chunks);
      results_parity ^= 1;
      Block::arrive_as_warp(block_.rest.results_staged);
    });
  }

 private:
  static constexpr int kGroups = Block::kTokens / kTokenGroup;
  /// A part is two steps, which are decoded and started together.
  static constexpr int kChunkParts = Block::kFp8 ? 1 : 2;
  using Sums = float[Block::kTokens / 2];
  using Stage = typename Block::Stage;
  using Part = Fragments<2>;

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

  /// Where the steps of a stage's tokens are, for the tensor cores, in units.
  struct TokenSteps {
    uint32_t first_stage;  ///< The low half of a descriptor.
    uint32_t high_half;
    uint32_t step;
    uint32_t panel;

    __device__ __forceinline__ TokenSteps(const Block& block, int width, bool down) {
      const uint64_t form = describe_tokens(/*swizzled=*/!down, width * kUnitBytes);
      first_stage = uniform(static_cast<uint32_t>(form) + unit_address(block.stages));
      high_half = uniform(form >> 32);
      step = uniform(down ? 2 * width : 2);
      panel = uniform((down ? width : Block::kTokens) * kPanelUnits);
    }
  };

  /// The next chunk to multiply, with its first part already decoded.
  struct Upcoming {
    Chunk chunk;
    Part first_part;
    uint32_t tokens;  ///< The low half of its stage's descriptor.
  };

  template <int kSums>
  __device__ __forceinline__ void multiply(float (&sums)[kSums], const TokenSteps& steps,
                                           int chunks) {
    Upcoming next;
    enter_stage(steps, next);
    next.first_part = decode(next.chunk, 0);
    pin(sums);
    // Nothing is in flight where the loop repeats: if it were, the assembler would keep every
    // width's operands alive at once.
#pragma unroll 1
    while (chunks >= Block::kStageChunks) {
      Stage& stage = start_stage<Block::kStageChunks>(sums, steps, next);
      chunks -= Block::kStageChunks;
      if (chunks > 0) {
        enter_stage(steps, next);
        cute::warpgroup_wait<1>();
        next.first_part = decode(next.chunk, 0);
        pin_part(next.first_part);
      }
      finish_stage(stage);
    }
    if (Block::kStageChunks > 1 && chunks > 0) finish_stage(start_stage<1>(sums, steps, next));
    pin(sums);
  }

  /// Starts all of a stage's steps. A part is decoded while the tensor cores work on the one
  /// before.
  template <int kChunks, int kSums>
  __device__ __forceinline__ Stage& start_stage(float (&sums)[kSums], const TokenSteps& steps,
                                                Upcoming& next) {
    Stage& stage = cursor_.in(block_.stages);
    cursor_.advance();
    Part current = next.first_part;
#pragma unroll
    for (int part = 0; part < kChunks * kChunkParts; ++part) {
      if (part > 0 && part % kChunkParts == 0)
        next.chunk = load_chunk(stage.weights[part / kChunkParts]);
      if (part > 1) cute::warpgroup_wait<1>();
      if (part > 0) current = decode(next.chunk, part % kChunkParts);
      pin_part(current);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t low = next.tokens + part / 2 * steps.panel + (part % 2 * 2 + i) * steps.step;
        multiply_async<Block::kFp8>(sums, current.steps[i], uint64_t{steps.high_half} << 32 | low);
      }
      cute::warpgroup_commit_batch();
    }
    return stage;
  }

  __device__ __forceinline__ static void finish_stage(Stage& stage) {
    cute::warpgroup_wait<0>();
    if (cute::elect_one_sync()) stage.free.arrive();
  }

  __device__ __forceinline__ void enter_stage(const TokenSteps& steps, Upcoming& next) const {
    Stage& stage = cursor_.in(block_.stages);
    stage.full.wait(cursor_.parity);
    next.chunk = load_chunk(stage.weights[0]);
    next.tokens = steps.first_stage + cursor_.offset / kUnitBytes;
  }

  __device__ __forceinline__ static void pin_part(Part& part) {
#pragma unroll
    for (Fragment& step : part.steps) pin(step.words);
  }

  __device__ __forceinline__ Chunk load_chunk(const std::byte* tile) const {
    Chunk chunk{*reinterpret_cast<const uint4*>(tile + codes_offset_)};
    const uint32_t scale_bytes = *reinterpret_cast<const uint16_t*>(tile + scales_offset_);
    if constexpr (Block::kFp8) {
      chunk.tables[0] = block_.rest.fp8_tables[term_][scale_bytes & 0xFF];
      chunk.tables[1] = block_.rest.fp8_tables[term_][scale_bytes >> 8];
    } else {
      chunk.scales = call_.layout.scale_codec.decode(scale_bytes);
    }
    return chunk;
  }

  __device__ __forceinline__ static Part decode(const Chunk& chunk, int part) {
    const uint4& codes = chunk.codes;
    if constexpr (Block::kFp8) {
      return {decode_to_fp8(codes.x, codes.y, chunk.tables[0], chunk.tables[1]),
              decode_to_fp8(codes.z, codes.w, chunk.tables[0], chunk.tables[1])};
    } else {
      return decode_to_bf16<Block::kOrder>(part == 0 ? codes.x : codes.z,
                                           part == 0 ? codes.y : codes.w, chunk.scales);
    }
  }

  /// A warpgroup with nothing to do in a pass still frees each stage.
  __device__ __forceinline__ void pass_stages(int chunks) {
    for (; chunks > 0; chunks -= Block::kStageChunks, cursor_.advance()) {
      Stage& stage = cursor_.in(block_.stages);
      stage.full.wait(cursor_.parity);
      Block::arrive_as_warp(stage.free);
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
    const uint32_t first =
        shared_address(block_.rest.results) + Finish::offset(unit, lane % 8, width);
    for_each_group(width, [&](int group) MOE4_INLINE {
      store_transposed(first + group * Finish::kGroupStride, finish(&rows[group * 4]).blocks,
                       group * kTokenGroup < width);
    });
  }

  Block& block_;
  const TiledCall& call_;
  int warp_;
  int term_ = 0;  ///< Of the FP8 weights.
  int codes_offset_;
  int scales_offset_;
  typename Block::StageCursor cursor_;
};

}  // namespace moe4::cuda::sm90
