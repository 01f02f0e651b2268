// The last step for many tokens: each token's results, weighted and summed in the order of its
// choices. A backend's `Results` says where they are:
//   row_of(slot)               from what was written at least two kernels earlier
//   exists(row)                whether the slot has a local expert
//   address(row, unit)         of kUnitColumns BF16 values
//   finish(row, column, value) the result that such a value stands for
#pragma once

#include <algorithm>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/slot_reader.cuh"
#include "backends/cuda/tokens.cuh"

namespace moe4::cuda {

inline constexpr int kCombineWarps = 4;
inline constexpr int kUnitColumns = kUnitBytes / 2;
inline constexpr int kTermsAtOnce = 8;  // So that their loads overlap.

template <class Results>
struct CombineParameters {
  Results results;
  SlotReader slots;
  Matrix out;
  int warp_units;  ///< How much of a token one warp takes.
  bool whole_units;
  bool weights_on_input;
};

template <class Results>
struct alignas(16) Term {
  typename Results::Row row;
  float weight;
};

/// Lists the token's choices that have a local expert, in order, and returns how many they are.
template <class Results>
__device__ int list_terms(const CombineParameters<Results>& p, int token, Term<Results>* terms) {
  const int lane = lane_index();
  const int choice = min(lane, p.slots.top_k - 1);
  const Term<Results> term{p.results.row_of(token * p.slots.top_k + choice),
                           p.weights_on_input ? 1 : p.slots.weight(token, choice)};
  const bool counts = lane == choice && Results::exists(term.row);
  const uint32_t counting = __ballot_sync(kWholeWarp, counts);
  if (counts) terms[__popc(counting & ((1U << lane) - 1))] = term;
  __syncwarp();
  return __popc(counting);
}

/// Adds one unit of each of the first `count` terms, or of kTermsAtOnce if that is fewer.
template <class Results>
__device__ __forceinline__ void add_terms(const Results& results, const Term<Results>* terms,
                                          int count, int unit, float (&sums)[kUnitColumns]) {
  uint4 loaded[kTermsAtOnce];
#pragma unroll
  for (int i = 0; i < kTermsAtOnce; ++i) {
    if (i < count)
      loaded[i] = __ldcs(static_cast<const uint4*>(results.address(terms[i].row, unit)));
  }
#pragma unroll
  for (int i = 0; i < kTermsAtOnce; ++i) {
    if (i == count) break;
    const auto& [row, weight] = terms[i];
    const uint32_t pairs[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
    for (int j = 0; j < kUnitColumns; ++j) {
      const float2 pair = unpack_bf16(pairs[j / 2]);
      const float value =
          results.finish(row, unit * kUnitColumns + j, j % 2 == 0 ? pair.x : pair.y);
      sums[j] = fmaf(weight, value, sums[j]);
    }
  }
}

template <class Results>
__device__ void store_unit(const CombineParameters<Results>& p, int token, int column,
                           const float (&sums)[kUnitColumns]) {
  if (!p.whole_units) {
#pragma unroll
    for (int i = 0; i < kUnitColumns; ++i) store_float(p.out, token, column + i, sums[i]);
    return;
  }
  const auto pair = [&](int i) {
    return p.out.dtype == DType::bf16 ? pack_bf16(sums[i], sums[i + 1])
                                      : bits_as<uint32_t>(__floats2half2_rn(sums[i], sums[i + 1]));
  };
  *reinterpret_cast<uint4*>(static_cast<uint16_t*>(p.out.data) + token * p.out.row_stride +
                            column) = {pair(0), pair(2), pair(4), pair(6)};
}

/// A warp sums a run of one token's columns. It finds the token's results once for all of them:
/// that takes more instructions than the sums do.
template <class Results>
__global__ __launch_bounds__(kCombineWarps* kWarpSize) void combine_kernel(
    const __grid_constant__ CombineParameters<Results> p) {
  __shared__ Term<Results> lists[kCombineWarps][kMaxTopK];
  const int warp = warp_index();
  const int token = blockIdx.x * kCombineWarps + warp;
  if (token >= p.slots.tokens) return;
  const int count = list_terms(p, token, lists[warp]);
  wait_for_predecessor();
  release_successor();
  if (count == 0 && p.slots.masked()) return;

  const int first_unit = blockIdx.y * p.warp_units;
  const int end = min(first_unit + p.warp_units, static_cast<int>(p.out.columns / kUnitColumns));
#pragma unroll 1
  for (int unit = first_unit + lane_index(); unit < end; unit += kWarpSize) {
    float sums[kUnitColumns] = {};
#pragma unroll 1
    for (int first = 0; first < count; first += kTermsAtOnce) {
      add_terms(p.results, lists[warp] + first, count - first, unit, sums);
    }
    store_unit(p, token, unit * kUnitColumns, sums);
  }
}

template <class Results>
void combine(const Problem& problem, const Job& job, const Results& results) {
  constexpr int kMostTurns = 4;
  const int turns = ceil_div(problem.spec.hidden, kWarpSize * kUnitColumns);
  // A warp takes several turns only where there are enough to fill the GPU twice over.
  const int warp_turns = static_cast<int>(std::clamp<int64_t>(
      job.out.rows * turns / (64 * problem.device.multiprocessors), 1, kMostTurns));
  launch<combine_kernel<Results>>(
      {dim3(ceil_div(job.slots.tokens, kCombineWarps), ceil_div(turns, warp_turns)),
       kCombineWarps * kWarpSize},
      CombineParameters<Results>{results, SlotReader(job.slots), job.out, warp_turns * kWarpSize,
                                 has_whole_units(job.out), problem.spec.weights_on_input},
      problem.device, job.stream);
}

}  // namespace moe4::cuda
