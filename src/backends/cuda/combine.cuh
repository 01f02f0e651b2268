// The last step for many tokens: each token's results, weighted and summed in the order of its
// choices. A backend's `Results` says where they are:
//   position_of(slot)               written at least two kernels earlier
//   exists(position)                whether the slot has a local expert
//   address(position, unit)         of kUnitColumns BF16 values
//   finish(position, column, value) the result that such a value stands for
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/slot_reader.cuh"
#include "backends/cuda/tokens.cuh"

namespace moe4::cuda {

inline constexpr int kCombineThreads = 256;
inline constexpr int kUnitColumns = kUnitBytes / 2;
inline constexpr int kChoicesAtOnce = 4;  // So that their loads overlap.

template <class Results>
struct CombineParameters {
  Results results;
  SlotReader slots;
  Matrix out;
  bool whole_units;
  bool weights_on_input;
};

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

/// A thread sums 8 columns of one token.
template <class Results>
__global__ __launch_bounds__(kCombineThreads) void combine_kernel(
    const __grid_constant__ CombineParameters<Results> p) {
  const SlotReader& slots = p.slots;
  const uint32_t units = p.out.columns / kUnitColumns;
  const uint32_t thread = blockIdx.x * kCombineThreads + threadIdx.x;
  const int token = min(thread / units, slots.tokens - 1);
  const int unit = thread % units;

  float sums[kUnitColumns] = {};
  bool any = false;
  for (int first = 0; first < slots.top_k; first += kChoicesAtOnce) {
    typename Results::Position positions[kChoicesAtOnce];
    float weights[kChoicesAtOnce];
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      positions[i] = p.results.position_of(token * slots.top_k + min(first + i, slots.top_k - 1));
    }
    slots.load_weights(token, first, weights);
    wait_for_predecessor();
    release_successor();
    uint4 results[kChoicesAtOnce];
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      const bool present = first + i < slots.top_k && Results::exists(positions[i]);
      const void* address = p.results.address(positions[i], unit);
      results[i] = present ? __ldcs(static_cast<const uint4*>(address)) : uint4{};
      weights[i] = !present ? 0 : p.weights_on_input ? 1 : weights[i];
      any |= present;
    }
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      const uint32_t pairs[] = {results[i].x, results[i].y, results[i].z, results[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float2 values = unpack_bf16(pairs[j]);
        if (first + i < slots.top_k && Results::exists(positions[i])) {
          const int column = unit * kUnitColumns + 2 * j;
          values = {p.results.finish(positions[i], column, values.x),
                    p.results.finish(positions[i], column + 1, values.y)};
        }
        sums[2 * j] = fmaf(weights[i], values.x, sums[2 * j]);
        sums[2 * j + 1] = fmaf(weights[i], values.y, sums[2 * j + 1]);
      }
    }
  }
  if (thread / units < slots.tokens && (any || !slots.masked())) {
    store_unit(p, token, unit * kUnitColumns, sums);
  }
}

template <class Results>
void combine(const Problem& problem, const Job& job, const Results& results) {
  const int64_t threads = job.out.rows * job.out.columns / kUnitColumns;
  launch<combine_kernel<Results>>(
      {dim3(ceil_div(threads, kCombineThreads)), kCombineThreads},
      CombineParameters<Results>{results, SlotReader(job.slots), job.out, has_whole_units(job.out),
                                 problem.spec.weights_on_input},
      problem.device, job.stream);
}

}  // namespace moe4::cuda
