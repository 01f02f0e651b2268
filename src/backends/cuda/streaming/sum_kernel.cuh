// The second launch for few tokens: block (s, t) adds up strip s of token t's output.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/streaming/parameters.cuh"

namespace moe4::cuda {

/// A team of two threads reads a strip's partials of one slice. The teams are divided among the
/// choices, and each adds every few of its choice's slices, so the order of the sum follows from
/// the spec.
inline constexpr int kSumTeams = kMaxTopK;
inline constexpr int kSumThreads = kSumTeams * 2;

/// A thread's unit of partials is four of a strip's rows, and the four that are 8 rows on.
struct UnitColumns {
  float low[4];
  float high[4];

  __device__ __forceinline__ static UnitColumns load(const std::byte* floats, int first) {
    const auto* four = reinterpret_cast<const float4*>(floats) + first / 4;
    const float4 a = __ldg(four);
    const float4 b = __ldg(four + 2);
    return {{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}};
  }

  __device__ __forceinline__ void add(uint4 unit) {
    const uint32_t pairs[] = {unit.x, unit.y, unit.z, unit.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      low[i] += unpack_bf16(pairs[i]).x;
      high[i] += unpack_bf16(pairs[i]).y;
    }
  }
};

__global__ __launch_bounds__(kSumThreads) void sum_kernel(
    const __grid_constant__ StreamingCall call) {
  __shared__ __align__(16) float team_sums[kSumTeams][kStripRows];
  const MatrixLayout& down = call.layout.down;
  const SlotReader& slots = call.slots;
  const int token = blockIdx.y;
  const int team = threadIdx.x / 2;
  const int unit = threadIdx.x % 2;
  const int teams_each = kSumTeams / slots.top_k;
  const int choice = team / teams_each;
  const int first_slice = team % teams_each;

  // None of this depends on the first launch, so it loads while that runs.
  const int expert = choice < slots.top_k ? slots.expert(token, choice) : Slots::kNone;
  UnitColumns scales{};
  UnitColumns biases{};
  float weight = 0;
  if (expert != Slots::kNone) {
    const std::byte* own = call.packed + expert * call.layout.expert_bytes;
    const int first = blockIdx.x * kStripRows + unit * 4;
    scales = UnitColumns::load(own + down.row_scales, first);
    if (down.biases != 0 && first_slice == 0) biases = UnitColumns::load(own + down.biases, first);
    weight = call.weights_on_input ? 1 : slots.weight(token, choice);
  }
  const bool untouched = slots.masked() && slots.expert(token, 0) == Slots::kNone;
  const int slices = expert != Slots::kNone ? down.chunks : 0;
  const auto* partials = reinterpret_cast<const uint4*>(
                             call.partials_of(token * slots.top_k + choice, blockIdx.x, 0)) +
                         unit;

  wait_for_predecessor();
  release_successor();

  UnitColumns sums{};
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int first = first_slice; first < slices; first += kAtOnce * teams_each) {
    uint4 units[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int slice = first + i * teams_each;
      units[i] = slice < slices ? __ldcg(partials + slice * 2) : uint4{};
    }
#pragma unroll
    for (const uint4& loaded : units) sums.add(loaded);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    team_sums[team][unit * 4 + i] = weight * fmaf(sums.low[i], scales.low[i], biases.low[i]);
    team_sums[team][unit * 4 + i + 8] = weight * fmaf(sums.high[i], scales.high[i], biases.high[i]);
  }
  __syncthreads();

  if (threadIdx.x >= kStripRows || untouched) return;
  float totals[4] = {};
#pragma unroll
  for (int i = 0; i < kSumTeams; ++i) totals[i % 4] += team_sums[i][threadIdx.x];
  store_float(call.out, token, blockIdx.x * kStripRows + threadIdx.x,
              (totals[0] + totals[1]) + (totals[2] + totals[3]));
}

}  // namespace moe4::cuda
