// The first step for many tokens: a counting sort of the slots, and beside it a pass over x.
#include <cub/block/block_scan.cuh>

#include "backends/cuda/fp8.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/slot_reader.cuh"
#include "backends/cuda/tiling.hpp"
#include "backends/cuda/tokens.cuh"

namespace moe4::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kSlotsAtOnce = 4;  // For each thread, so that their loads overlap.
constexpr int kOneSorterSlots = 2048;

struct SortParameters {
  SortScratch scratch;
  SlotReader slots;
  int tile_groups;  ///< The most groups of kTokenGroup tokens in a tile.
  int sorters;
  int sorter_slots;
};

struct PrepareParameters : SortParameters {
  TiledCall call;
  TokenReader x;
};

/// One block's part of the sort. The order within an expert varies, which changes no result: a
/// token's sums do not depend on its column.
class Sorter {
 public:
  /// With several sorters, count_kernel must have run.
  __device__ __forceinline__ void sort(const SortParameters& p) {
    if (p.sorters == 1) {
      count(p);
    } else {
      collect_counts(p);
    }
    cut_tiles(p);
    place(p);
  }

  /// Counts the block's slots for each expert.
  __device__ void count(const SortParameters& p) {
    for (int e = threadIdx.x; e < p.slots.local_experts; e += kThreads) total_[e] = cursor_[e] = 0;
    __syncthreads();
    for_each_slot(p, [&](int /*slot*/, int expert) {
      if (expert != Slots::kNone) atomicAdd(&total_[expert], 1);
    });
    __syncthreads();
  }

  __device__ void publish_counts(const SortParameters& p) const {
    for (int e = threadIdx.x; e < p.slots.local_experts; e += kThreads) {
      p.scratch.sorter_counts[blockIdx.x * p.slots.local_experts + e] = total_[e];
    }
  }

 private:
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  __device__ void collect_counts(const SortParameters& p) {
    for (int e = threadIdx.x; e < p.slots.local_experts; e += kThreads) {
      int total = 0;
      int before = 0;
#pragma unroll 16
      for (int sorter = 0; sorter < p.sorters; ++sorter) {
        const int count = p.scratch.sorter_counts[sorter * p.slots.local_experts + e];
        total += count;
        before += sorter < blockIdx.x ? count : 0;
      }
      total_[e] = total;
      cursor_[e] = before;
    }
    __syncthreads();
  }

  /// Cuts each expert's rows into tiles of nearly equal width, so that none is almost empty.
  __device__ void cut_tiles(const SortParameters& p) {
    const SortScratch& scratch = p.scratch;
    uint64_t earlier = 0;  // Rows in the high half, tiles in the low.
    for (int e = threadIdx.x; e - threadIdx.x < p.slots.local_experts; e += kThreads) {
      const int total = e < p.slots.local_experts ? total_[e] : 0;
      const int groups = ceil_div(total, kTokenGroup);
      const int tiles = ceil_div(groups, p.tile_groups);
      const int width = tiles == 0 ? 0 : ceil_div(groups, tiles) * kTokenGroup;
      uint64_t start;
      uint64_t sum;
      Scan(scan_).ExclusiveSum(uint64_t(groups * kTokenGroup) << 32 | tiles, start, sum);
      start += earlier;
      earlier += sum;
      const int first_row = start >> 32;
      first_row_[e] = first_row;
      width_[e] = width;
      for (int i = blockIdx.x; i < tiles; i += p.sorters) {
        const int tile = static_cast<int>(start) + i;
        scratch.tiles[tile] = {e, first_row + i * width, min(width, total - i * width), tiles > 1};
        scratch.finished_slabs[tile] = 0;
      }
      __syncthreads();
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) *scratch.counters = {static_cast<int>(earlier)};
  }

  __device__ void place(const SortParameters& p) {
    const SortScratch& scratch = p.scratch;
    for_each_slot(p, [&](int slot, int expert) {
      if (expert == Slots::kNone) {
        scratch.positions[slot] = {};
        return;
      }
      const int rank = atomicAdd(&cursor_[expert], 1);
      const int index = rank % width_[expert];
      const int width = min(width_[expert], round_up(total_[expert], kTokenGroup) - (rank - index));
      const int row = first_row_[expert] + rank;

      scratch.positions[slot] = {row - index, static_cast<int16_t>(width),
                                 static_cast<int16_t>(index)};
      scratch.row_slots[row] = slot;
    });
  }

  template <class Visit>
  __device__ static void for_each_slot(const SortParameters& p, Visit visit) {
    const int end = min(p.slots.size(), static_cast<int>(blockIdx.x + 1) * p.sorter_slots);
    for (int first = blockIdx.x * p.sorter_slots + threadIdx.x; first < end;
         first += kSlotsAtOnce * kThreads) {
      int experts[kSlotsAtOnce];
      p.slots.load_experts(first, kThreads, end - 1, experts);
#pragma unroll
      for (int i = 0; i < kSlotsAtOnce; ++i) {
        if (first + i * kThreads < end) visit(first + i * kThreads, experts[i]);
      }
    }
  }

  int total_[kMaxExperts];
  int cursor_[kMaxExperts];
  int first_row_[kMaxExperts];
  int width_[kMaxExperts];
  Scan::TempStorage scan_;
};

/// Calls visit(column, values) for each of a lane's pieces of a token, the whole warp together.
template <bool kPlain, class Visit>
__device__ void for_each_piece(const PrepareParameters& p, int token, Visit visit) {
  constexpr int kPiecesAtOnce = kPlain ? 4 : 2;
  constexpr int kStride = kWarpSize * kLaneColumns;
  const int own = lane_index() * kLaneColumns;
  for (int first = 0; first < p.x.columns(); first += kPiecesAtOnce * kStride) {
    LaneColumns pieces[kPiecesAtOnce];
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      pieces[i] = p.x.load<kPlain>(p.x.row(token), first + i * kStride + own);
    }
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      if (first + i * kStride >= p.x.columns()) break;
      visit(first + i * kStride + own, p.x.to_bf16<kPlain>(pieces[i]).pairs);
    }
  }
}

/// A warp rewrites one token as operand units, unless no expert here will read it.
template <bool kPlain>
__device__ void convert_token(const PrepareParameters& p, int token) {
  const int lane = lane_index();
  const bool read_here = lane < p.slots.top_k && p.slots.expert(token, lane) != Slots::kNone;
  if (!__any_sync(kWholeWarp, read_here)) return;
  const TiledScratch& scratch = p.call.scratch;
  auto* units = reinterpret_cast<uint4*>(scratch.inputs + int64_t{token} * scratch.input_pitch);
  const int columns = p.call.layout.padded_hidden();
  const auto store_up_scales = [&](float token_scale) {
    if (lane >= p.slots.top_k) return;
    scratch.up_scales[token * p.slots.top_k + lane] =
        token_scale * (p.call.weights_on_input ? p.slots.weight(token, lane) : 1);
  };
  if (!p.call.fp8) {
    if (p.call.weights_on_input) store_up_scales(1);
    for_each_piece<kPlain>(p, token, [&](int column, const uint32_t* v) {
      const uint4 low = transpose_quad(v[0], v[1], v[2], v[3]);
      const uint4 high = transpose_quad(v[4], v[5], v[6], v[7]);
      if (column >= columns) return;
      units[column / kChunkColumns * 8 + lane % 4] = low;
      units[column / kChunkColumns * 8 + lane % 4 + 4] = high;
    });
    return;
  }
  PeakFinder peak;
  for_each_piece<kPlain>(p, token, [&](int /*column*/, const uint32_t* v) {
    for (int i = 0; i < 8; ++i) peak.add(v[i]);
  });
  const Fp8Quantizer quantizer(__reduce_max_sync(kWholeWarp, peak.bits()));
  store_up_scales(quantizer.product_scale());
  for_each_piece<kPlain>(p, token, [&](int column, const uint32_t* v) {
    const uint2 low = quantizer.quantize(v[0], v[1], v[2], v[3]);
    const uint2 high = quantizer.quantize(v[4], v[5], v[6], v[7]);
    const uint4 unit = transpose_quad(low.x, low.y, high.x, high.y);
    if (column < columns) units[column / kLaneColumns] = unit;
  });
}

/// Several sorters need each other's counts first. A single one counts for itself.
__global__ __launch_bounds__(kThreads) void count_kernel(const __grid_constant__ SortParameters p) {
  __shared__ Sorter sorter;
  wait_for_predecessor();
  release_successor();
  sorter.count(p);
  sorter.publish_counts(p);
}

__global__ __launch_bounds__(kThreads) void sort_kernel(const __grid_constant__ SortParameters p) {
  __shared__ Sorter sorter;
  wait_for_predecessor();
  release_successor();
  sorter.sort(p);
}

template <bool kPlain>
__global__ __launch_bounds__(kThreads) void prepare_kernel(
    const __grid_constant__ PrepareParameters p) {
  __shared__ Sorter sorter;
  if (blockIdx.x == 0) p.slots.prefetch_ids();
  wait_for_predecessor();
  release_successor();
  if (blockIdx.x >= p.sorters) {
    const int token = (blockIdx.x - p.sorters) * kWarps + warp_index();
    if (token < p.slots.tokens) convert_token<kPlain>(p, token);
    return;
  }
  sorter.sort(p);
}

/// Shares the slots among the sorters, and has them count if they are several.
SortParameters begin_sort(const Problem& problem, const Job& job, const SortScratch& scratch,
                          int tile_tokens) {
  const int slots = job.slots.size();
  const int sorter_slots =
      slots <= kOneSorterSlots
          ? slots
          : std::max(kSlotsAtOnce * kThreads, ceil_div(slots, SortScratch::kMaxSorters));
  const SortParameters p{.scratch = scratch,
                         .slots = SlotReader(job.slots),
                         .tile_groups = tile_tokens / kTokenGroup,
                         .sorters = ceil_div(slots, sorter_slots),
                         .sorter_slots = sorter_slots};
  if (p.sorters > 1)
    launch<count_kernel>({dim3(p.sorters), kThreads}, p, problem.device, job.stream);
  return p;
}

}  // namespace

void sort_slots(const Problem& problem, const Job& job, const SortScratch& scratch,
                int tile_tokens) {
  const SortParameters p = begin_sort(problem, job, scratch, tile_tokens);
  launch<sort_kernel>({dim3(p.sorters), kThreads}, p, problem.device, job.stream);
}

void prepare_tiles(const Problem& problem, const Job& job, const TiledCall& call, int tile_tokens) {
  const PrepareParameters p{begin_sort(problem, job, call.scratch, tile_tokens), call,
                            TokenReader(job.x)};
  const Grid grid{dim3(p.sorters + ceil_div(job.slots.tokens, kWarps)), kThreads};
  if (p.x.plain()) {
    launch<prepare_kernel<true>>(grid, p, problem.device, job.stream);
  } else {
    launch<prepare_kernel<false>>(grid, p, problem.device, job.stream);
  }
}

}  // namespace moe4::cuda
