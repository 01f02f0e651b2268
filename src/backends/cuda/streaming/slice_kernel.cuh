// The first launch for few tokens: team (c, s) of blocks runs slice c of the expert that slot s
// chose.
#pragma once

#include <cooperative_groups.h>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/streaming/parameters.cuh"
#include "backends/cuda/streaming/strip_stream.cuh"
#include "layer/activation.hpp"

namespace moe4::cuda {

inline constexpr int kMaxGroupSize = 8;  // The tokens in one tensor-core step.
inline constexpr int kMaxSliceWarps = 16;

/// Bytes from one token to the next in shared memory. The extra unit staggers their banks.
__host__ __device__ constexpr int token_pitch(int columns) { return 2 * columns + kUnitBytes; }

/// The block's shared memory. A ring for each warp follows, and then the group's tokens.
struct alignas(128) SliceShared {
  float split_sums[kMaxSliceWarps - kSlabStrips][4][kWarpSize];  ///< Of all but the first split.
  alignas(16) uint16_t intermediate[kMaxGroupSize][token_pitch(kChunkColumns) / 2];
  uint8_t group_slots[kMaxSliceWarps][kMaxGroupSize];  ///< Each warp finds them for itself.
};

/// Slots that chose the same expert, and so share one pass over its weights.
struct Group {
  int expert;
  int size;
  const uint8_t* slots;
};

/// The group that `slot` is first in; its size is 0 if there is none. Every warp derives the same
/// groups from the ids, so nothing needs sorting.
__device__ __forceinline__ Group find_group(const StreamingCall& call, int slot, uint8_t* members) {
  const int lane = lane_index();
  const int slot_count = call.slots.size();
  int expert = 0;
  int before = 0;
  int after = 0;
  // The round that holds the slot itself comes first, so that one load serves a small batch.
#pragma unroll 1
  for (int round = 0, rounds = ceil_div(slot_count, kWarpSize); round < rounds; ++round) {
    const int turn = slot / kWarpSize + round;
    const int other = (turn < rounds ? turn : turn - rounds) * kWarpSize + lane;
    const int chosen = other < slot_count ? call.slots.expert_of(other) : Slots::kNone;
    if (round == 0) expert = __shfl_sync(kWholeWarp, chosen, slot % kWarpSize);
    const bool follows = chosen == expert && other >= slot;
    const uint32_t followers = __ballot_sync(kWholeWarp, follows);
    const int rank = after + __popc(followers & ((1U << lane) - 1));
    if (follows && rank < kMaxGroupSize) members[rank] = other;
    before += __popc(__ballot_sync(kWholeWarp, chosen == expert && other < slot));
    after += __popc(followers);
  }
  __syncwarp();
  const bool leads = expert != Slots::kNone && (before & (call.group_size - 1)) == 0;
  return {expert, leads ? min(after, call.group_size) : 0, members};
}

/// Brings the group's tokens into shared memory, as BF16 with zeros for padding. A load in the main
/// loop would be slow even from L1, which answers in order and so would wait for the weights.
template <bool kPlain>
__device__ __forceinline__ void stage_tokens(const StreamingCall& call, const Group& group,
                                             std::byte* tokens) {
  const int columns = call.layout.padded_hidden();
#pragma unroll 1
  for (int member = 0; member < group.size; ++member, tokens += token_pitch(columns)) {
    const uint16_t* row = call.x.row(call.slots.token_of(group.slots[member]));
    constexpr int kStep = kPlain ? kUnitBytes / 2 : kLaneColumns;
#pragma unroll 1
    for (int column = threadIdx.x * kStep; column < columns; column += blockDim.x * kStep) {
      std::byte* to = tokens + 2 * column;
      if constexpr (!kPlain) {
        *reinterpret_cast<LaneColumns*>(to) = call.x.to_bf16(call.x.load(row, column));
      } else if (column < call.x.columns()) {
        copy_unit_async(shared_address(to), row + column);
      } else {
        *reinterpret_cast<uint4*>(to) = {};
      }
    }
  }
  commit_copies();
}

/// Where `wanted` is false this leaves `columns` as they are, which costs no instruction.
__device__ __forceinline__ void load_columns_if(bool wanted, uint32_t address,
                                                LaneColumns& columns) {
  uint32_t (&v)[8] = columns.pairs;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %9, 0;"
      " @p ld.shared.v4.b32 {%0, %1, %2, %3}, [%8];"
      " @p ld.shared.v4.b32 {%4, %5, %6, %7}, [%8 + 16];}"
      : "+r"(v[0]), "+r"(v[1]), "+r"(v[2]), "+r"(v[3]), "+r"(v[4]), "+r"(v[5]), "+r"(v[6]),
        "+r"(v[7])
      : "r"(address), "r"(int{wanted})
      : "memory");
}

/// Waits for all the blocks that take this slice.
__device__ __forceinline__ void sync_team(const StreamingCall& call) {
#if __CUDA_ARCH__ >= 900
  if (call.block_bits > 0) return cooperative_groups::this_cluster().sync();
#endif
  __syncthreads();
}

/// Writes to the same place in the shared memory of all the blocks that take this slice.
__device__ __forceinline__ void store_to_team(const StreamingCall& call, uint16_t& place,
                                              float value) {
  place = encode_bf16(value);
#if __CUDA_ARCH__ >= 900
  if (call.block_bits > 0) {
    *cooperative_groups::this_cluster().map_shared_rank(&place, ~blockIdx.x & 1) =
        encode_bf16(value);
  }
#endif
}

/// Applies the activation to a strip's sums, and stores its features for each of the group.
__device__ __forceinline__ void store_features(const StreamingCall& call, const Group& group,
                                               int strip, const RowFactors& factors,
                                               const float (&sums)[4], SliceShared& shared) {
  const int lane = lane_index();
  const int row = strip * kStripRows + lane / 4;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int member = lane % 4 * 2 + i;
    if (member >= group.size) return;
    const float weight = call.weights_on_input ? call.slots.weight_of(group.slots[member]) : 1;
    const float first = factors.apply(0, sums[i] * weight);
    const float second = factors.apply(1, sums[2 + i] * weight);
    uint16_t* features = shared.intermediate[member];
    store_to_team(call, features[call.layout.feature_of_up_row(row + 8)],
                  activate(call.activation, first, second));
    if (!call.layout.gated) {
      store_to_team(call, features[call.layout.feature_of_up_row(row)],
                    activate<ActivationKind::relu2>(call.activation, 0.0F, first));
    }
  }
}

/// A warp's share of its slice. The up product has 8 strips, or 4 without a gate, and the warps of
/// a block that share one split its chunks. The down product's strips are dealt out to the team.
struct WarpShare {
  int slice;
  int block_strips;
  int strip;     ///< Of the slice's up product.
  int up_strip;  ///< The same, within the matrix.
  int first_chunk;
  int up_chunks;
  int team_warps;
  int first_down_strip;
  int down_strips;

  __device__ __forceinline__ WarpShare(const StreamingCall& call, int warp) {
    const PackedLayout& layout = call.layout;
    const int block = blockIdx.x & ((1 << call.block_bits) - 1);
    const int strip_bits = (layout.gated ? 3 : 2) - call.block_bits;
    const int split = warp >> strip_bits;
    const int split_bits = call.warp_bits - strip_bits;
    slice = blockIdx.x >> call.block_bits;
    block_strips = 1 << strip_bits;
    strip = block * block_strips + (warp & (block_strips - 1));
    up_strip = (slice * block_strips << call.block_bits) + strip;
    first_chunk = layout.up.chunks * split >> split_bits;
    up_chunks = (layout.up.chunks * (split + 1) >> split_bits) - first_chunk;
    team_warps = 1 << (call.block_bits + call.warp_bits);
    first_down_strip = (block << call.warp_bits) + warp;
    down_strips = (layout.down.slabs * kSlabStrips - first_down_strip + team_warps - 1) >>
                  (call.block_bits + call.warp_bits);
  }

  __device__ __forceinline__ PieceRun up_run(const PackedLayout& layout,
                                             const std::byte* expert) const {
    return {expert + layout.tile_offset(layout.up, up_strip / kSlabStrips, first_chunk),
            up_strip % kSlabStrips, layout.up.slabs * layout.tile_bytes, up_chunks};
  }

  __device__ __forceinline__ PieceRun down_run(const PackedLayout& layout,
                                               const std::byte* expert) const {
    return {expert + layout.tile_offset(layout.down, first_down_strip / kSlabStrips, slice),
            first_down_strip % kSlabStrips, team_warps / kSlabStrips * layout.tile_bytes,
            down_strips};
  }
};

/// Leaves each strip's whole sums with its first warp, and says whether this is one.
__device__ __forceinline__ bool join_splits(const StreamingCall& call, const WarpShare& share,
                                            int warp, float (&sums)[4], SliceShared& shared) {
  const int lane = lane_index();
  const int others = (1 << call.warp_bits) - share.block_strips;
  if (others == 0) return true;
  const bool first = warp < share.block_strips;
  if (!first) {
    for (int i = 0; i < 4; ++i) shared.split_sums[warp - share.block_strips][i][lane] = sums[i];
  }
  __syncthreads();
#pragma unroll 1
  for (int other = warp; first && other < others; other += share.block_strips) {
    for (int i = 0; i < 4; ++i) sums[i] += shared.split_sums[other][i][lane];
  }
  return first;
}

template <CodeOrder kOrder, bool kPlain>
__global__ __maxnreg__(80) void slice_kernel(const __grid_constant__ StreamingCall call) {
  extern __shared__ SliceShared slice_shared[];
  SliceShared& shared = slice_shared[0];
  auto* rings = reinterpret_cast<std::byte*>(slice_shared + 1);
  std::byte* tokens = rings + (kRingBytes << call.warp_bits);
  const PackedLayout& layout = call.layout;
  const int warp = warp_index();
  const int lane = lane_index();
  const WarpShare share(call, warp);

  call.slots.prefetch_ids();
  if (call.block_bits > 0) sync_team(call);  // A block must be running before another writes to it.
  wait_for_predecessor();
  release_successor();
  const Group group = find_group(call, blockIdx.y, shared.group_slots[warp]);
  if (group.size == 0) return;

  const std::byte* expert = call.packed + group.expert * layout.expert_bytes;
  const RowFactors factors(expert, layout.up, share.up_strip, lane);
  stage_tokens<kPlain>(call, group, tokens);
  StripStream<kOrder> stream(layout, rings + warp * kRingBytes, share.up_run(layout, expert),
                             share.down_run(layout, expert));
  wait_for_copies<kRingDepth>();
  __syncthreads();

  // Lane 4g + t supplies token g. Lanes without one supply zeros.
  const bool has_token = lane / 4 < group.size;
  const uint32_t own_columns = shared_address(tokens) +
                               lane / 4 * token_pitch(layout.padded_hidden()) +
                               2 * (share.first_chunk * kChunkColumns + lane % 4 * kLaneColumns);
  LaneColumns columns{};
  float sums[4] = {};
  stream.consume(share.up_chunks, [&](int chunk, const auto& piece) MOE4_INLINE {
    load_columns_if(has_token, own_columns + chunk * 2 * kChunkColumns, columns);
    piece.multiply(columns, sums);
  });

  if (join_splits(call, share, warp, sums, shared))
    store_features(call, group, share.strip, factors, sums, shared);
  sync_team(call);

  load_columns_if(has_token,
                  shared_address(&shared.intermediate[lane / 4][lane % 4 * kLaneColumns]), columns);
  const int member = lane % 4 * 2;
  const auto partials_of = [&](int which) {
    return call.partials_of(group.slots[min(which, group.size - 1)], share.first_down_strip,
                            share.slice) +
           lane / 4;
  };
  uint32_t* partials[] = {partials_of(member), partials_of(member + 1)};
  stream.consume(share.down_strips, [&](int /*index*/, const auto& piece) MOE4_INLINE {
    float results[4] = {};
    piece.multiply(columns, results);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (member + i < group.size) *partials[i] = pack_bf16(results[i], results[2 + i]);
      partials[i] += share.team_warps * call.words_per_strip();
    }
  });
}

}  // namespace moe4::cuda
