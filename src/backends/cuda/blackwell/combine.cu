#include "backends/cuda/combine.cuh"

#include "backends/cuda/blackwell/steps.hpp"

namespace moe4::cuda::blackwell {
namespace {

/// The down product's sums, which still lack their global scales and bias.
struct DownSums {
  using Position = SlotRow;

  Call call;

  __device__ Position position_of(int slot) const { return call.scratch.down.slot_rows[slot]; }
  __device__ static bool exists(const Position& slot) { return slot.expert != Slots::kNone; }

  __device__ const void* address(const Position& slot, int unit) const {
    return reinterpret_cast<const uint16_t*>(call.scratch.down.sums) +
           int64_t{slot.row} * call.layout.down.rows + unit * kUnitColumns;
  }

  __device__ float finish(const Position& slot, int column, float sum) const {
    const WeightLayout& down = call.layout.down;
    const std::byte* expert = call.expert(slot.expert);
    return fmaf(sum * down.scales_in(expert).weights, slot.global_scale,
                down.has_bias ? down.biases_in(expert)[column] : 0);
  }
};

}  // namespace

void combine_sums(const Problem& problem, const Job& job, const Call& call) {
  combine(problem, job, DownSums{call});
}

}  // namespace moe4::cuda::blackwell
