// From a strip's sums for 8 tokens to BF16 results, for the kernels that multiply tiles.
#pragma once

#include "backends/cuda/tiling.hpp"
#include "backends/cuda/warp.cuh"
#include "layer/activation.hpp"

namespace moe4::cuda {

/// Each 8 x 8 block is a register: lane 4g + t holds feature g of tokens 2t and 2t + 1. Once
/// transposed, it is an operand unit for each of 8 tokens.
template <int kBlocks>
struct ResultBlocks {
  uint32_t blocks[kBlocks];
};

/// Finishes the down product.
struct Project {
  static constexpr int kBlocks = 2;

  __device__ __forceinline__ ResultBlocks<2> operator()(const float* rows) const {
    return {pack_bf16(rows[0], rows[1]), pack_bf16(rows[2], rows[3])};
  }

  /// Where a token's unit goes, from the start of the results of a run of slabs.
  __device__ __forceinline__ static int offset(int unit, int token, int width) {
    return unit / 8 * width * 8 * kUnitBytes + result_unit_offset(token, unit % 8);
  }
  static constexpr int kGroupStride = kTokenGroup * 8 * kUnitBytes;
};

/// Finishes the up product.
template <ActivationKind kKind>
struct Activate {
  static constexpr int kBlocks = kKind == ActivationKind::relu2 ? 2 : 1;
  const Activation& activation;

  __device__ __forceinline__ ResultBlocks<kBlocks> operator()(const float* rows) const {
    const auto pair = [&](int gate, int up) {
      return pack_bf16(activate<kKind>(activation, rows[gate], rows[up]),
                       activate<kKind>(activation, rows[gate + 1], rows[up + 1]));
    };
    if constexpr (kBlocks == 1) {
      return {pair(0, 2)};
    } else {
      return {pair(0, 0), pair(2, 2)};
    }
  }

  __device__ __forceinline__ static int offset(int unit, int token, int width) {
    return (unit * width + token) * kUnitBytes;
  }
  static constexpr int kGroupStride = kTokenGroup * kUnitBytes;
};

/// Calls body(finish) with the step that ends this product, so that the body's loop has no branch.
template <class Body>
__device__ __forceinline__ void with_finish(const TiledCall& call, bool down, Body body) {
  if (down) return body(Project{});
  with_activation_kind(call.activation.kind, [&](auto kind) MOE4_INLINE {
    body(Activate<decltype(kind)::value>{call.activation});
  });
}

}  // namespace moe4::cuda
