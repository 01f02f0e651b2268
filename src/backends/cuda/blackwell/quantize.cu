// Rounding each product's activations to FP4. A block takes one slot.
#include <cub/block/block_reduce.cuh>

#include "backends/cuda/blackwell/steps.hpp"
#include "backends/cuda/blackwell/with_format.hpp"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/slot_reader.cuh"
#include "backends/cuda/tokens.cuh"
#include "format/blocks.hpp"
#include "layer/activation.hpp"

namespace moe4::cuda::blackwell {
namespace {

constexpr int kThreads = 128;

struct TokenParameters {
  Call call;
  SlotReader slots;
  TokenReader x;
  bool weights_on_input;
};

struct ActivatedParameters {
  Call call;
  Activation activation;
};

struct alignas(16) LaneSums {
  float values[kLaneColumns];
};

/// Rounds the slot's row. read(column, values) gives its kLaneColumns values from there on.
template <Format kFormat, class Read>
__device__ __forceinline__ void quantize_row(SlotRow slot, const Call& call,
                                             const WeightLayout& weights,
                                             const ProductScratch& product, Read read) {
  constexpr int kSize = block_size(kFormat);
  const RowLayout& row = weights.row;
  slot.global_scale =
      kFormat == Format::mxfp4 ? 1 : weights.scales_in(call.expert(slot.expert)).input;
  if (kFormat == Format::nvfp4 && slot.global_scale == 0) {
    using Reduce = cub::BlockReduce<int, kThreads>;
    __shared__ Reduce::TempStorage storage;
    __shared__ float dynamic_scale;
    int peak_bits = 0;  // They order like the magnitudes, with NaN on top.
    for (int column = threadIdx.x * kLaneColumns; column < row.columns;
         column += kThreads * kLaneColumns) {
      float values[kLaneColumns];
      read(column, values);
      peak_bits = max(peak_bits, bits_as<int>(largest_magnitude(values, kLaneColumns)));
    }
    peak_bits = Reduce(storage).Reduce(peak_bits, [](int a, int b) { return max(a, b); });
    if (threadIdx.x == 0) dynamic_scale = global_scale_for(kFormat, bits_as<float>(peak_bits));
    __syncthreads();
    slot.global_scale = dynamic_scale;
  }
  if (threadIdx.x == 0) product.slot_rows[blockIdx.x] = slot;

  struct alignas(kSize / 2) Codes {
    uint8_t pairs[kSize / 2];
  };
  auto* row_codes = reinterpret_cast<Codes*>(product.codes + row.code_offset(slot.row));
  for (int block = threadIdx.x; block < row.blocks; block += kThreads) {
    float values[kSize] = {};
    if (block * kSize < row.columns) {
#pragma unroll
      for (int i = 0; i < kSize; i += kLaneColumns) read(block * kSize + i, values + i);
    }
    Codes codes;
    product.scales[row.scale_offset(slot.scale_row, block)] =
        quantize_block(kFormat, values, slot.global_scale, codes.pairs);
    row_codes[block] = codes;
  }
}

template <Format kFormat>
__global__ __launch_bounds__(kThreads) void token_kernel(
    const __grid_constant__ TokenParameters p) {
  const CallScratch& scratch = p.call.scratch;
  const int slot = blockIdx.x;
  wait_for_predecessor();
  release_successor();
  const auto [first_row, width, index] = scratch.sort.positions[slot];
  if (width == 0) {
    scratch.up.slot_rows[slot] = scratch.down.slot_rows[slot] = {.expert = Slots::kNone};
    return;
  }
  const SlotRow place{.expert = p.slots.expert_of(slot),
                      .row = first_row + index,
                      .scale_row = scratch.first_scale_rows[first_row / kTokenGroup] + index};
  const uint16_t* token = p.x.row(p.slots.token_of(slot));
  const float weight = p.weights_on_input ? p.slots.weight_of(slot) : 1;
  const auto read = [&](int column, float* values) MOE4_INLINE {
    const LaneColumns stored = p.x.load(token, column);
#pragma unroll
    for (int i = 0; i < kLaneColumns; i += 2) {
      const float2 pair = p.x.to_floats(stored.pairs[i / 2]);
      values[i] = pair.x * weight;
      values[i + 1] = pair.y * weight;
    }
  };
  quantize_row<kFormat>(place, p.call, p.call.layout.up, scratch.up, read);
}

template <Format kFormat>
__global__ __launch_bounds__(kThreads) void activated_kernel(
    const __grid_constant__ ActivatedParameters p) {
  const CallScratch& scratch = p.call.scratch;
  const WeightLayout& up = p.call.layout.up;
  wait_for_predecessor();
  release_successor();
  const SlotRow slot = scratch.up.slot_rows[blockIdx.x];
  if (slot.expert == Slots::kNone) return;
  const std::byte* expert = p.call.expert(slot.expert);
  const GlobalScales scales = up.scales_in(expert);
  const float* sums = reinterpret_cast<const float*>(scratch.up.sums) + int64_t{slot.row} * up.rows;

  const auto read_sums = [&](int first, float weight_scale, float* values) MOE4_INLINE {
    const auto stored = *reinterpret_cast<const LaneSums*>(sums + first);
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      values[i] = fmaf(stored.values[i] * weight_scale, slot.global_scale,
                       up.has_bias ? up.biases_in(expert)[first + i] : 0);
    }
  };
  const auto read = [&](int column, float* values) MOE4_INLINE {
    float gates[kLaneColumns] = {};
    if (up.gate_rows != 0) read_sums(column, scales.gate, gates);
    read_sums(up.gate_rows + column, scales.weights, values);
    with_activation_kind(p.activation.kind, [&](auto kind) MOE4_INLINE {
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        values[i] = activate<decltype(kind)::value>(p.activation, gates[i], values[i]);
      }
    });
  };
  quantize_row<kFormat>(slot, p.call, p.call.layout.down, scratch.down, read);
}

}  // namespace

void quantize_tokens(const Problem& problem, const Job& job, const Call& call) {
  const TokenParameters parameters{call, SlotReader(job.slots), TokenReader(job.x),
                                   problem.spec.weights_on_input};
  with_format(problem.spec.format, [&](auto format) {
    launch<token_kernel<format>>({dim3(job.slots.size()), kThreads}, parameters, problem.device,
                                 job.stream);
  });
}

void quantize_activated(const Problem& problem, const Job& job, const Call& call) {
  const ActivatedParameters parameters{call, problem.spec.activation};
  with_format(problem.spec.format, [&](auto format) {
    launch<activated_kernel<format>>({dim3(job.slots.size()), kThreads}, parameters, problem.device,
                                     job.stream);
  });
}

}  // namespace moe4::cuda::blackwell
