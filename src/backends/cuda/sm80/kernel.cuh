// The kernel for many tokens on any GPU from Ampere on: one launch for each product, and one block
// for each tile of tokens and run of slabs.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "backends/cuda/epilogue.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/sm80/tiles.hpp"
#include "backends/cuda/with_constant.hpp"

namespace moe4::cuda::sm80 {

/// Copies one chunk after another into the stages. A stage holds the tokens, 128 swizzled bytes
/// each, and then a tile of weights for each slab.
template <TileShape kShape>
class Loader {
 public:
  static constexpr int kThreads = kShape.warps * kWarpSize;
  static constexpr int kWeightsOffset = kShape.tokens * kPanelBytes;

  __device__ Loader(const TileParameters& p, const TokenTile& tile, int first_slab, int slabs)
      : weight_bytes_(slabs * p.call.layout.tile_bytes), width_(tile.width()) {
    const TiledCall& call = p.call;
    const MatrixLayout& matrix = p.down ? call.layout.down : call.layout.up;
    chunks_left_ = matrix.chunks;
    weight_stride_ = matrix.slabs * call.layout.tile_bytes;
    weights_ = call.packed + tile.expert * call.layout.expert_bytes +
               call.layout.tile_offset(matrix, first_slab, 0) + threadIdx.x * kUnitBytes;

    // Neighbouring threads copy what is adjacent in the source: x is by tokens, the other by units.
    const int thread = threadIdx.x;
    const int unit = p.down ? thread / 8 % 8 : thread % 8;
    row_ = p.down ? thread / 64 * 8 + thread % 8 : thread / 8;
    token_offset_ = row_ * kPanelBytes + (unit ^ row_ % 8) * kUnitBytes;
    tokens_ = p.down ? call.intermediate_of(tile.first_row) : call.scratch.inputs;
    chunk_stride_ = p.down ? width_ * kPanelBytes : kPanelBytes;
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int row = min(row_ + i * kRowsAtOnce, tile.tokens - 1);
      sources_[i] = p.down ? (unit * width_ + row) * kUnitBytes
                           : call.token_of(call.scratch.row_slots[tile.first_row + row]) *
                                     call.scratch.input_pitch +
                                 unit * kUnitBytes;
    }
  }

  __device__ __forceinline__ void request(uint32_t stage) {
    if (chunks_left_-- > 0) {
      const int own = threadIdx.x * kUnitBytes;
#pragma unroll
      for (int offset = 0; offset < kShape.slabs() * kMaxTileBytes;
           offset += kThreads * kUnitBytes) {
        if (own + offset < weight_bytes_)
          copy_unit_async(stage + kWeightsOffset + own + offset, weights_ + offset);
      }
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) {
        if (row_ + i * kRowsAtOnce < width_) {
          copy_unit_async(stage + token_offset_ + i * kRowsAtOnce * kPanelBytes,
                          tokens_ + sources_[i]);
        }
      }
      weights_ += weight_stride_;
      tokens_ += chunk_stride_;
    }
    commit_copies();
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / kPanelUnits;
  static constexpr int kRowsEach = kShape.tokens / kRowsAtOnce;

  const std::byte* weights_;
  const std::byte* tokens_;
  uint32_t sources_[kRowsEach];
  int weight_bytes_;
  int weight_stride_;
  int chunk_stride_;
  int token_offset_;
  int row_;
  int width_;

  int chunks_left_;
};

/// A warp's strips of one slab, times all the tile's tokens.
template <TileShape kShape>
class WarpProduct {
 public:
  static constexpr int kStrips = kShape.strips;
  static constexpr int kGroups = kShape.tokens / kTokenGroup;

  __device__ explicit WarpProduct(const PackedLayout& layout) : layout_(layout) {
    const int strip = warp_index() * kStrips;
    const int lane = lane_index();
    const int tile = Loader<kShape>::kWeightsOffset + strip / kSlabStrips * layout.tile_bytes;
    codes_offset_ = tile + strip % kSlabStrips * kStripCodeBytes + lane * kUnitBytes;
    scales_offset_ =
        tile + layout.scales_offset(strip % kSlabStrips) + layout.lane_scale_offset(lane);
    tokens_offset_ = lane % 8 * kPanelBytes + (lane / 8 ^ lane % 8) * kUnitBytes;
  }

  template <int kUsedGroups>
  __device__ __forceinline__ void add_chunk(const std::byte* stage) {
    uint4 codes[kStrips];
    uint32_t scales[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      codes[strip] =
          *reinterpret_cast<const uint4*>(stage + codes_offset_ + strip * kStripCodeBytes);
      scales[strip] = layout_.scale_codec.decode(*reinterpret_cast<const uint16_t*>(
          stage + scales_offset_ + strip * layout_.strip_scale_bytes));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragments<2> rows[kStrips];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const uint4& words = codes[strip];
        rows[strip] = decode_to_bf16<CodeOrder::scattered>(
            half == 0 ? words.x : words.z, half == 0 ? words.y : words.w, scales[strip]);
      }
      const std::byte* tokens = stage + (tokens_offset_ ^ half * 4 * kUnitBytes);
#pragma unroll
      for (int group = 0; group < kUsedGroups; ++group) {
        uint32_t units[4];
        cute::SM75_U32x4_LDSM_N::copy(
            *reinterpret_cast<const cute::uint128_t*>(tokens + group * kTokenGroup * kPanelBytes),
            units[0], units[1], units[2], units[3]);
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) {
          const int step = i / kStrips;
          multiply_step(sums_[group][i % kStrips], rows[i % kStrips].steps[step], units[2 * step],
                        units[2 * step + 1]);
        }
      }
    }
  }

  /// `scale_of(token)` multiplies a token's sums. `to` is the start of the tile's results.
  template <class Finish, class ScaleOf>
  __device__ __forceinline__ void store(const Finish& finish, const RowFactors (&factors)[kStrips],
                                        ScaleOf scale_of, int first_strip, int width,
                                        std::byte* to) const {
    constexpr int kUnits = kStrips * Finish::kBlocks;
    const int lane = lane_index();
    const auto address = [&](int unit, int group) {
      return to + Finish::offset(first_strip * Finish::kBlocks + unit, lane / 4, width) +
             group * Finish::kGroupStride;
    };
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group * kTokenGroup >= width) break;
      const int token = group * kTokenGroup + lane % 4 * 2;
      const float2 scales{scale_of(token), scale_of(token + 1)};
      uint32_t units[kUnits];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        float rows[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float sum = sums_[group][strip][i] * (i % 2 == 0 ? scales.x : scales.y);
          rows[i] = factors[strip].apply(i / 2, sum);
        }
        const auto results = finish(rows);
#pragma unroll
        for (int i = 0; i < Finish::kBlocks; ++i) {
          cute::SM75_U32x1_MOVM_T::copy(results.blocks[i], units[strip * Finish::kBlocks + i]);
        }
      }
      // Four lanes now share each unit. Where they have four, each writes a whole one.
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        if constexpr (kUnits < 4) {
          reinterpret_cast<uint32_t*>(address(i, group))[lane % 4] = units[i];
        } else if (i % 4 == 0) {
          *reinterpret_cast<uint4*>(address(i + lane % 4, group)) =
              transpose_quad(units[i], units[i + 1], units[i + 2], units[i + 3]);
        }
      }
    }
  }

 private:
  const PackedLayout& layout_;
  int codes_offset_;
  int scales_offset_;
  int tokens_offset_;
  float sums_[kGroups][kStrips][4] = {};
};

template <int kShapeIndex>
inline constexpr TileShape kShapeAt = kTileShapes[kShapeIndex];

template <int kShapeIndex>
__global__ __launch_bounds__(
    kShapeAt<kShapeIndex>.warps* kWarpSize,
    kShapeAt<kShapeIndex>.blocks) void tiles_kernel(const __grid_constant__ TileParameters p) {
  constexpr TileShape kShape = kShapeAt<kShapeIndex>;
  constexpr int kStageBytes = kShape.stage_bytes();
  constexpr int kLastStage = (kShape.stages - 1) * kStageBytes;
  extern __shared__ __align__(128) std::byte stages[];
  const TiledCall& call = p.call;
  wait_for_predecessor();
  release_successor();
  const TokenTile tile = call.scratch.tiles[blockIdx.y];
  if (blockIdx.y >= call.scratch.counters->tile_count) return;

  const MatrixLayout& matrix = p.down ? call.layout.down : call.layout.up;
  const int first_slab = blockIdx.x * kShape.slabs();
  Loader<kShape> loader(p, tile, first_slab, min(kShape.slabs(), matrix.slabs - first_slab));
#pragma unroll 1
  for (int offset = 0; offset < kLastStage; offset += kStageBytes) {
    loader.request(shared_address(stages) + offset);
  }

  const int first_strip = first_slab * kSlabStrips + warp_index() * kShape.strips;
  const bool has_rows = first_strip < matrix.slabs * kSlabStrips;
  RowFactors factors[kShape.strips];
#pragma unroll
  for (int i = 0; i < kShape.strips; ++i) {
    factors[i] = RowFactors(call.packed + tile.expert * call.layout.expert_bytes, matrix,
                            has_rows ? first_strip + i : 0, lane_index());
  }

  WarpProduct<kShape> product(call.layout);
  constexpr int kGroups = WarpProduct<kShape>::kGroups;

  with_constant<1, kGroups>(tile.width() / kTokenGroup, [&](auto groups) MOE4_INLINE {
    int vacated = kLastStage;
#pragma unroll 1
    for (int chunk = 0; chunk < matrix.chunks; ++chunk) {
      const int current = vacated == kLastStage ? 0 : vacated + kStageBytes;
      wait_for_copies<kShape.stages - 2>();
      __syncthreads();
      loader.request(shared_address(stages) + vacated);
      if (has_rows) product.template add_chunk<decltype(groups)::value>(stages + current);
      vacated = current;
    }
  });
  if (!has_rows) return;

  const auto scale_of = [&](int token) {
    if (p.down || !call.weights_on_input || token >= tile.tokens) return 1.0F;
    return call.scratch.up_scales[call.scratch.row_slots[tile.first_row + token]];
  };
  std::byte* to = p.down ? call.results_of(tile.first_row) : call.intermediate_of(tile.first_row);
  with_finish(call, p.down, [&](auto finish) MOE4_INLINE {
    product.store(finish, factors, scale_of, first_strip, tile.width(), to);
  });
}

template <int kShapeIndex>
void launch_tiles(const TileParameters& p, const DeviceInfo& device, Stream stream) {
  constexpr TileShape kShape = kTileShapes[kShapeIndex];
  const int slabs = (p.down ? p.call.layout.down : p.call.layout.up).slabs;
  const Grid grid{dim3(ceil_div(slabs, kShape.slabs()), p.most_tiles), kShape.warps * kWarpSize,
                  kShape.shared_bytes()};
  launch<tiles_kernel<kShapeIndex>>(grid, p, device, stream);
}

}  // namespace moe4::cuda::sm80
