#include "backends/cuda/launch.cuh"
#include "backends/cuda/slot_reader.cuh"
#include "backends/cuda/tiling.hpp"
#include "backends/cuda/tokens.cuh"

namespace moe4::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kUnitColumns = kUnitBytes / 2;
constexpr int kChoicesAtOnce = 4;  // So that their loads overlap.

struct CombineParameters {
  TiledCall call;
  SlotReader slots;
  Matrix out;
  bool whole_units;
};

__device__ void store_unit(const CombineParameters& p, int token, int column,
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
__global__ __launch_bounds__(kThreads) void combine_kernel(
    const __grid_constant__ CombineParameters p) {
  const SlotReader& slots = p.slots;
  const uint32_t units = p.out.columns / kUnitColumns;
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  const int token = min(thread / units, slots.tokens - 1);
  const int unit = thread % units;

  float sums[kUnitColumns] = {};
  bool any = false;
  for (int first = 0; first < slots.top_k; first += kChoicesAtOnce) {
    SlotPosition positions[kChoicesAtOnce];
    float weights[kChoicesAtOnce];
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      positions[i] =
          p.call.scratch.positions[token * slots.top_k + min(first + i, slots.top_k - 1)];
    }
    slots.load_weights(token, first, weights);
    wait_for_predecessor();
    release_successor();
    uint4 results[kChoicesAtOnce];
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      const auto [first_row, width, index] = positions[i];
      const bool present = first + i < slots.top_k && width != 0;
      const std::byte* address = p.call.results_of(first_row) + unit / 8 * width * 8 * kUnitBytes +
                                 result_unit_offset(index, unit % 8);
      results[i] = present ? __ldcs(reinterpret_cast<const uint4*>(address)) : uint4{};
      weights[i] = !present ? 0 : p.call.weights_on_input ? 1 : weights[i];
      any |= present;
    }
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      const uint32_t pairs[] = {results[i].x, results[i].y, results[i].z, results[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 values = unpack_bf16(pairs[j]);
        sums[2 * j] = fmaf(weights[i], values.x, sums[2 * j]);
        sums[2 * j + 1] = fmaf(weights[i], values.y, sums[2 * j + 1]);
      }
    }
  }
  if (thread / units < slots.tokens && (any || !slots.masked())) {
    store_unit(p, token, unit * kUnitColumns, sums);
  }
}

}  // namespace

void combine_tiles(const Problem& problem, const Job& job, const TiledCall& call) {
  const int64_t threads = job.out.rows * job.out.columns / kUnitColumns;
  launch<combine_kernel>(
      {dim3(ceil_div(threads, kThreads)), kThreads},
      CombineParameters{call, SlotReader(job.slots), job.out, has_whole_units(job.out)},
      problem.device, job.stream);
}

}  // namespace moe4::cuda
