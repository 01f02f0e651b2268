#include "backends/cuda/streaming.hpp"

#include "backends/cuda/knob.hpp"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/slot_reader.cuh"
#include "backends/cuda/strip_stream.cuh"
#include "layer/activation.hpp"
#include "layer/arena.hpp"

namespace moe4::cuda {
namespace {

constexpr int kGroupSize = 8;  // The tokens in one tensor-core step.
constexpr int kUpWarps = 4;
constexpr int kMaxDownWarps = 16;

struct StreamingParameters {
  const std::byte* packed;
  PackedLayout layout;
  SlotReader slots;
  Activation activation;
  bool weights_on_input;
  int split_bits;
  TokenReader input;       ///< x for the up kernel, and `intermediate` for the down kernel.
  uint16_t* intermediate;  ///< BF16 [slots, padded intermediate]
  Matrix out;
  int early;

  __host__ __device__ int splits() const { return 1 << split_bits; }

  __device__ StripPart part(const MatrixLayout& matrix, int expert, int strip, int split) const {
    const int pairs = ceil_div(matrix.chunks, 2);
    const int first = 2 * (pairs * split >> split_bits);
    const int end = min(2 * (pairs * (split + 1) >> split_bits), matrix.chunks);
    return {packed + expert * layout.expert_bytes, strip, first, end - first};
  }
};

/// Up to 8 slots that chose the same expert, and so share one pass over its weights.
struct Group {
  int16_t expert;
  int16_t size;
  uint8_t slots[kGroupSize];
};

/// A warp fills in the group that `slot` is first in; its size is 0 if there is none. Every warp
/// derives the same groups from expert_of(slot), so nothing needs sorting.
template <class ExpertOf>
__device__ __forceinline__ void find_group(int slot, int slot_count, ExpertOf expert_of,
                                           Group& group) {
  const int lane = lane_index();
  const int expert = expert_of(slot);
  int before = 0;
  int after = 0;
#pragma unroll 1
  for (int other = lane; other - lane < slot_count; other += kWarpSize) {
    const bool same = other < slot_count && expert_of(other) == expert;
    const uint32_t followers = __ballot_sync(kWholeWarp, same && other >= slot);
    const int rank = after + __popc(followers & ((1U << lane) - 1));
    if (same && other >= slot && rank < kGroupSize) group.slots[rank] = other;
    before += __popc(__ballot_sync(kWholeWarp, same && other < slot));
    after += __popc(followers);
  }
  if (lane == 0) {
    group.expert = expert;
    group.size = expert != Slots::kNone && before % kGroupSize == 0 ? min(after, kGroupSize) : 0;
  }
  __syncwarp();
}

/// Applies the activation to a strip's sums, and writes each slot's features.
__device__ void store_intermediate(const StreamingParameters& p, const Group& group, int strip,
                                   const RowFactors& factors, const float (&sums)[4]) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int member = lane % 4 * 2 + i;
    if (member >= group.size) return;
    const int slot = group.slots[member];
    const float weight = p.weights_on_input ? p.slots.weight_of(slot) : 1;
    const float first = factors.apply(0, sums[i] * weight);
    const float second = factors.apply(1, sums[2 + i] * weight);
    uint16_t* features = p.intermediate + slot * p.layout.padded_intermediate();
    const int row = strip * kStripRows + lane / 4;
    features[p.layout.feature_of_up_row(row + 8)] =
        encode_bf16(activate(p.activation, first, second));
    if (!p.layout.gated) {
      features[p.layout.feature_of_up_row(row)] = encode_bf16(activate(p.activation, 0.0F, first));
    }
  }
}

/// Block (x, y) computes a few strips for the group that slot y leads, if it leads one.
template <CodeOrder kOrder, bool kPlain>
__global__ __launch_bounds__(kUpWarps* kWarpSize, 8) void streaming_up_kernel(
    const __grid_constant__ StreamingParameters p) {
  __shared__ __align__(128) std::byte rings[kUpWarps][kRingBytes];
  __shared__ float partial_sums[kUpWarps][4][kWarpSize];
  __shared__ Group groups[kUpWarps];
  const int warp = warp_index();
  const int lane = lane_index();
  const int strip = (blockIdx.x * kUpWarps + warp) >> p.split_bits;
  const int split = warp & (p.splits() - 1);
  wait_for_predecessor();
  if (p.early & 1) release_successor();

  Group& group = groups[warp];
  find_group(blockIdx.y, p.slots.size(), [&](int slot) { return p.slots.expert_of(slot); }, group);
  if (group.size == 0) return;

  const StripPart part = p.part(p.layout.up, group.expert, strip, split);
  StripStream<kOrder> stream(p.layout, p.layout.up, rings[warp]);
  stream.aim(part);
  stream.fill([] {});
  const RowFactors factors(part.expert, p.layout.up, strip, lane);
  const uint16_t* row =
      lane / 4 < group.size ? p.input.row(p.slots.token_of(group.slots[lane / 4])) : nullptr;
  float sums[4] = {};
  if (p.early & 2) release_successor();
  stream.template multiply<kPlain>(part, p.input, row, sums, [] {});
  release_successor();

  for (int i = 0; i < 4; ++i) partial_sums[warp][i][lane] = sums[i];
  __syncthreads();
  if (split != 0) return;
  for (int other = warp + 1; other < warp + p.splits(); ++other) {
    for (int i = 0; i < 4; ++i) sums[i] += partial_sums[other][i][lane];
  }
  store_intermediate(p, group, strip, factors, sums);
}

/// The down kernel's shared memory, ahead of its rings and partial sums.
struct alignas(128) DownPlan {
  Group groups[kMaxStreamingSlots];  ///< By leading slot.
  float weights[kMaxStreamingSlots];
  int16_t experts[kMaxStreamingSlots];
  uint8_t leaders[kMaxStreamingSlots];
  int group_count;

  __device__ void build(const StreamingParameters& p, int warps) {
    const SlotReader& slots = p.slots;
    const int lane = lane_index();
    for (int slot = threadIdx.x; slot < slots.size(); slot += blockDim.x) {
      experts[slot] = slots.expert_of(slot);
      weights[slot] = p.weights_on_input ? 1 : slots.weight_of(slot);
    }
    __syncthreads();
    for (int slot = warp_index(); slot < slots.size(); slot += warps) {
      find_group(slot, slots.size(), [&](int other) { return experts[other]; }, groups[slot]);
    }
    __syncthreads();
    if (warp_index() == 0) {
      int count = 0;
      for (int slot = lane; slot - lane < slots.size(); slot += kWarpSize) {
        const bool leads = slot < slots.size() && groups[slot].size != 0;
        const uint32_t found = __ballot_sync(kWholeWarp, leads);
        if (leads) leaders[count + __popc(found & ((1U << lane) - 1))] = slot;
        count += __popc(found);
      }
      if (lane == 0) group_count = count;
    }
    __syncthreads();
  }
};

/// Sums each token's slots in the order of its choices. `results` is [slots, splits, 16].
__device__ void combine_strip(const StreamingParameters& p, const DownPlan& plan,
                              const float* results) {
  const SlotReader& slots = p.slots;
  const int row = threadIdx.x % kStripRows;
  for (int token = threadIdx.x / kStripRows; token < slots.tokens;
       token += blockDim.x / kStripRows) {
    if (slots.masked() && plan.experts[token] == Slots::kNone) continue;
    float total = 0;
    for (int slot = token * slots.top_k; slot < (token + 1) * slots.top_k; ++slot) {
      if (plan.experts[slot] == Slots::kNone) continue;
      float result = 0;
      for (int split = 0; split < p.splits(); ++split) {
        result += results[(slot * p.splits() + split) * kStripRows + row];
      }
      total = fmaf(plan.weights[slot], result, total);
    }
    store_float(p.out, token, blockIdx.x * kStripRows + row, total);
  }
}

/// A block computes one strip of the output for every slot, so it can combine them itself. Its
/// weights do not depend on the up kernel, and start to load before that ends.
template <CodeOrder kOrder>
__global__ __launch_bounds__(kMaxDownWarps* kWarpSize, 2) void streaming_down_kernel(
    const __grid_constant__ StreamingParameters p) {
  extern __shared__ DownPlan plans[];
  DownPlan& plan = plans[0];
  const int warp = warp_index();
  const int lane = lane_index();
  const int warps = blockDim.x / kWarpSize;
  auto* rings = reinterpret_cast<std::byte*>(plans + 1);
  auto* results = reinterpret_cast<float*>(rings + warps * kRingBytes);
  plan.build(p, warps);

  // A warp always has the same split, of every `teams`th group.
  const int split = warp & (p.splits() - 1);
  const int team = warp >> p.split_bits;
  const int teams = warps >> p.split_bits;
  const int group_count = plan.group_count;
  const auto part_of = [&](int index) {
    return p.part(p.layout.down, plan.experts[plan.leaders[index]], blockIdx.x, split);
  };
  StripStream<kOrder> stream(p.layout, p.layout.down, rings + warp * kRingBytes);
  int requested = team;
  const auto aim_at_next_group = [&] {
    if (requested < group_count) stream.aim(part_of(requested));
    requested += teams;
  };
  stream.fill(aim_at_next_group);
  for (int i = team; i < group_count; i += teams) {
    const Group& group = plan.groups[plan.leaders[i]];
    const StripPart part = part_of(i);
    RowFactors factors(part.expert, p.layout.down, part.strip, lane);
    if (i == team) {
      wait_for_predecessor();
      if (p.early & 4) release_successor();
    }
    float sums[4] = {};
    const uint16_t* row = lane / 4 < group.size ? p.input.row(group.slots[lane / 4]) : nullptr;
    stream.template multiply<true>(part, p.input, row, sums, aim_at_next_group);
    if (split != 0) factors = factors.without_bias();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int member = lane % 4 * 2 + j % 2;
      if (member >= group.size) continue;
      results[(group.slots[member] * p.splits() + split) * kStripRows + j / 2 * 8 + lane / 4] =
          factors.apply(j / 2, sums[j]);
    }
  }
  wait_for_predecessor();
  release_successor();
  __syncthreads();
  combine_strip(p, plan, results);
}

template <CodeOrder kOrder>
void launch_both(const Problem& problem, StreamingParameters p, Stream stream) {
  const PackedLayout& layout = p.layout;
  const int slots = p.slots.size();
  const Grid up{dim3(layout.up.slabs * p.splits(), slots), kUpWarps * kWarpSize};
  if (p.input.plain()) {
    launch<streaming_up_kernel<kOrder, true>>(up, p, problem.device, stream);
  } else {
    launch<streaming_up_kernel<kOrder, false>>(up, p, problem.device, stream);
  }

  p.input =
      TokenReader(Matrix::dense(p.intermediate, DType::bf16, slots, layout.padded_intermediate()));
  p.split_bits = knob("K_DS", p.split_bits);
  // As few teams as take the same number of rounds, within the device's shared memory.
  const size_t fixed_bytes = sizeof(DownPlan) + slots * p.splits() * kStripRows * sizeof(float);
  const int warps_that_fit = (problem.device.shared_memory - fixed_bytes) / kRingBytes;
  const int most_teams = std::min(knob("K_DW", kMaxDownWarps), warps_that_fit) / p.splits();
  const int warps = ceil_div(slots, ceil_div(slots, most_teams)) * p.splits();
  const Grid down{dim3(problem.spec.hidden / kStripRows), warps * kWarpSize,
                  fixed_bytes + warps * kRingBytes};
  launch<streaming_down_kernel<kOrder>>(down, p, problem.device, stream);
}

}  // namespace

size_t streaming_scratch_bytes(const Problem& problem, int64_t tokens) {
  Arena arena;
  arena.take<uint16_t>(std::min<int64_t>(tokens * problem.spec.top_k, kMaxStreamingSlots) *
                       PackedLayout(problem).padded_intermediate());
  return arena.bytes();
}

void run_streaming(const Problem& problem, const Job& job, int splits) {
  const StreamingParameters parameters{.packed = job.packed,
                                       .layout = PackedLayout(problem),
                                       .slots = SlotReader(job.slots),
                                       .activation = problem.spec.activation,
                                       .weights_on_input = problem.spec.weights_on_input,
                                       .split_bits = splits / 2,
                                       .input = TokenReader(job.x),
                                       .intermediate = Arena(job.scratch).take<uint16_t>(0),
                                       .out = job.out,
                                       .early = knob("K_EARLY", 6)};
  if (parameters.layout.order == CodeOrder::scattered) {
    launch_both<CodeOrder::scattered>(problem, parameters, job.stream);
  } else {
    launch_both<CodeOrder::nibbles>(problem, parameters, job.stream);
  }
}

}  // namespace moe4::cuda
