// The router: FP32 logits from BF16 products, and then a warp for each token's choice.
#include "backends/cuda/router.hpp"

#include <cooperative_groups.h>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/tiling.hpp"
#include "backends/cuda/tokens.cuh"
#include "backends/cuda/with_constant.hpp"

namespace moe4::cuda {
namespace {

/// Each warp takes every eighth chunk. That holds for any batch, so a token's logits never vary.
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

struct RouterParameters {
  LayerSpec spec;
  RoutingJob job;
  TokenReader input;
  int block_experts;  ///< A small batch spreads the weights over more blocks than whole strips
                      ///< would.
};

template <int kEach>
struct OneWarp {
  static constexpr int kExpertsEach = kEach;
  static constexpr int kSize = kWarpSize;
  __device__ static int rank() { return lane_index(); }

  template <class Visit>
  __device__ __forceinline__ static void for_each(int /*experts*/, Visit visit) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) visit(i, i * kSize + rank());
  }

  __device__ static void sync() { __syncwarp(); }
  __device__ static float sum(float value) { return warp_sum(value); }

  __device__ static Candidate best(Candidate candidate) {
    // Flipping a negative float's other bits orders floats as integers. Adding 0 turns -0 into 0.
    const auto flip = [](int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; };
    const int mine = flip(bits_as<int>(candidate.key + 0.0F));
    const int top = __reduce_max_sync(kWholeWarp, mine);
    return {bits_as<float>(flip(top)),
            __reduce_min_sync(kWholeWarp, mine == top ? candidate.index : kMaxExperts)};
  }
};

/// A block's logits: kStrips * 16 experts by kGroups * 8 tokens.
template <int kStrips, int kGroups, bool kPlain>
class LogitTile {
 public:
  static constexpr int kExperts = kStrips * kStripRows;
  static constexpr int kTokens = kGroups * kTokenGroup;

  struct Partials {
    float sums[kWarps][kTokens][kExperts];
    float squares[kWarps][kTokens];
  };

  __device__ explicit LogitTile(const RouterParameters& p) : p_(p) {}

  /// The weights do not depend on earlier kernels, and have usually left L2 since the last call.
  __device__ __forceinline__ void prefetch_weights() const {
    constexpr int kLineColumns = 64;
    const PackedRouter& router = p_.job.router;
    const int lines = (last_expert() + 1 - first_expert()) * router.padded_width / kLineColumns;
    for (int64_t plane = 0; plane < router.planes; ++plane) {
      const uint16_t* rows =
          router.weight + (plane * p_.spec.experts + first_expert()) * router.padded_width;
      for (int line = threadIdx.x; line < lines; line += kThreads)
        prefetch_to_l2(rows + line * kLineColumns);
    }
    for (const float* vector : {router.logit_bias, router.selection_bias, router.expert_scale}) {
      if (vector != nullptr && threadIdx.x == 0) prefetch_to_l2(vector + first_expert());
    }
  }

  __device__ __forceinline__ void compute(Partials& partials) {
    const int width = p_.job.router.padded_width;
    const int first = warp_index() * kChunkColumns + lane_index() % 4 * kLaneColumns;
    for (int plane = 0; plane < p_.job.router.planes; ++plane) {
      // Loading several chunks at once matters where a few blocks must hide the latency alone.
      constexpr int kAtOnce = kPlain && kGroups == 1 ? 6 : 1;
      constexpr int kStride = kWarps * kChunkColumns;
      for (int column = first; column < width; column += kAtOnce * kStride) {
        Operands operands[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          operands[i] = load(plane, column + i * kStride < width ? column + i * kStride : column);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (column + i * kStride < width) accumulate(operands[i], plane == 0);
        }
      }
    }
    share(partials);
    __syncthreads();
    finish(partials);
  }

 private:
  struct Operands {
    LaneColumns weights[kStrips][2];
    LaneColumns tokens[kGroups];
  };

  __device__ int first_expert() const { return blockIdx.x * p_.block_experts; }
  __device__ int last_expert() const {
    return min(first_expert() + p_.block_experts, p_.spec.experts) - 1;
  }
  __device__ int first_token() const { return blockIdx.y * kTokens; }

  /// Rows past the last expert or token repeat it.
  __device__ __forceinline__ Operands load(int plane, int column) const {
    const PackedRouter& router = p_.job.router;
    const int row = lane_index() / 4;
    Operands operands;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int64_t expert = min(first_expert() + 8 * i + row, last_expert());
      operands.weights[i / 2][i % 2] = load_units(
          router.weight + (plane * p_.spec.experts + expert) * router.padded_width + column);
    }
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const int token = min(first_token() + kTokenGroup * i + row, p_.job.tokens - 1);
      operands.tokens[i] = p_.input.load<kPlain>(p_.input.row(token), column);
    }
    return operands;
  }

  __device__ __forceinline__ void accumulate(const Operands& operands, bool first_plane) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const LaneColumns& stored = operands.tokens[group];
      LaneColumns rounded = p_.input.to_bf16<kPlain>(stored);
      multiply(operands, rounded, group);
      if (!kPlain && p_.input.fp16()) {  // What rounding to BF16 lost is itself a BF16.
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float2 exact = p_.input.to_floats(stored.pairs[i]);
          const float2 used = unpack_bf16(rounded.pairs[i]);
          rounded.pairs[i] = pack_bf16(exact.x - used.x, exact.y - used.y);
        }
        multiply(operands, rounded, group);
      }
      if (first_plane && p_.spec.routing.rms_epsilon > 0) {
#pragma unroll
        for (const uint32_t pair : stored.pairs) {
          const float2 values = p_.input.to_floats(pair);
          squares_[group] = fmaf(values.x, values.x, fmaf(values.y, values.y, squares_[group]));
        }
      }
    }
  }

  __device__ __forceinline__ void multiply(const Operands& operands, const LaneColumns& tokens,
                                           int group) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const auto& [low, high] = operands.weights[strip];
        multiply_step(sums_[strip][group],
                      {low.pairs[i], high.pairs[i], low.pairs[i + 1], high.pairs[i + 1]},
                      tokens.pairs[i], tokens.pairs[i + 1]);
      }
    }
  }

  __device__ __forceinline__ void share(Partials& partials) const {
    const int warp = warp_index();
    const int lane = lane_index();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) {
        partials.sums[warp][group * kTokenGroup + lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] =
            sums_[i / 4][group][i % 4];
      }
      float squares = squares_[group] + __shfl_xor_sync(kWholeWarp, squares_[group], 1);
      squares += __shfl_xor_sync(kWholeWarp, squares, 2);
      if (lane % 4 == 0) partials.squares[warp][group * kTokenGroup + lane / 4] = squares;
    }
  }

  __device__ __forceinline__ void finish(const Partials& partials) const {
    for (int i = threadIdx.x; i < kTokens * kExperts; i += kThreads) {
      const int token = first_token() + i / kExperts;
      const int expert = first_expert() + i % kExperts;
      if (token >= p_.job.tokens || expert > last_expert()) continue;
      float logit = 0;
      float squares = 0;
      for (int warp = 0; warp < kWarps; ++warp) {
        logit += partials.sums[warp][i / kExperts][i % kExperts];
        squares += partials.squares[warp][i / kExperts];
      }
      const float epsilon = p_.spec.routing.rms_epsilon;
      if (epsilon > 0) logit /= sqrtf(squares / p_.input.columns() + epsilon);
      if (p_.job.router.logit_bias != nullptr) logit += p_.job.router.logit_bias[expert];
      p_.job.logits[token * p_.spec.experts + expert] = logit;
    }
  }

  const RouterParameters& p_;
  float sums_[kStrips][kGroups][4] = {};
  float squares_[kGroups] = {};
};

size_t choice_shared_bytes(const LayerSpec& spec) { return kWarps * spec.experts * sizeof(float); }

/// The grid's warps share out the tokens.
__device__ void choose_experts(const RouterParameters& p) {
  extern __shared__ float boards[];
  float* board = boards + warp_index() * p.spec.experts;
  const int blocks = gridDim.x * gridDim.y;
  for (int token = warp_index() * blocks + blockIdx.y * gridDim.x + blockIdx.x;
       token < p.job.tokens; token += kWarps * blocks) {
    // A lane holds 4, 8, 16 or 32 experts.
    with_constant<2, 5>(32 - __clz((p.spec.experts - 1) / kWarpSize), [&](auto bits) MOE4_INLINE {
      TokenRouter<OneWarp<1 << decltype(bits)::value>>(p.spec, p.job, board).route(token);
    });
  }
}

template <class Tile, bool kAlsoChoose>
__global__ __launch_bounds__(kThreads) void logits_kernel(
    const __grid_constant__ RouterParameters p) {
  __shared__ typename Tile::Partials partials;
  if (blockIdx.y == 0) Tile(p).prefetch_weights();
  wait_for_predecessor();
  if (!kAlsoChoose) release_successor();
  Tile(p).compute(partials);
  if constexpr (kAlsoChoose) {
    cooperative_groups::this_grid().sync();
    release_successor();
    choose_experts(p);
  }
}

__global__ __launch_bounds__(kThreads,
                             2) void choice_kernel(const __grid_constant__ RouterParameters p) {
  wait_for_predecessor();
  release_successor();
  choose_experts(p);
}

template <class Tile, bool kAlsoChoose>
void launch_tile(RouterParameters p, int block_experts, const DeviceInfo& device) {
  p.block_experts = block_experts;
  const Grid grid{
      dim3(ceil_div(p.spec.experts, block_experts), ceil_div(p.job.tokens, Tile::kTokens)),
      kThreads, kAlsoChoose ? choice_shared_bytes(p.spec) : 0, kAlsoChoose};
  launch<logits_kernel<Tile, kAlsoChoose>>(grid, p, device, p.job.stream);
}

/// Returns whether the launch also chose the experts.
template <bool kPlain>
bool launch_logits(const RouterParameters& p, const DeviceInfo& device) {
  using Small = LogitTile<1, 1, kPlain>;
  using Large = LogitTile<2, 4, kPlain>;
  const auto blocks = [&](int block_experts) {
    return ceil_div(p.spec.experts, block_experts) * ceil_div(p.job.tokens, Small::kTokens);
  };
  // A cooperative launch needs room for all its blocks at once, so it asks for one an SM at most.
  for (int block_experts = 2; block_experts <= Small::kExperts; block_experts *= 2) {
    if (blocks(block_experts) > device.multiprocessors) continue;
    launch_tile<Small, true>(p, block_experts, device);
    return true;
  }
  if (blocks(Small::kExperts) <= 2 * device.multiprocessors) {
    launch_tile<Small, false>(p, Small::kExperts, device);
  } else {
    launch_tile<Large, false>(p, Large::kExperts, device);
  }
  return false;
}

}  // namespace

void run_router(const Problem& problem, const RoutingJob& job) {
  const RouterParameters p{problem.spec, job, TokenReader(job.input.input)};
  if (job.input.input.present()) {
    const auto logits = p.input.plain() ? launch_logits<true> : launch_logits<false>;
    if (logits(p, problem.device)) return;
  }
  launch<choice_kernel>({dim3(ceil_div(job.tokens, kWarps)), kThreads, choice_shared_bytes(p.spec)},
                        p, problem.device, job.stream);
}

}  // namespace moe4::cuda
