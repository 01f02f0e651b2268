// The kernels around the two products, in the order that they run.
#pragma once

#include "backends/cuda/blackwell/layout.hpp"

namespace moe4::cuda::blackwell {

/// What a call's kernels read.
struct Call {
  const std::byte* packed;
  ExpertLayout layout;
  CallScratch scratch;

  [[nodiscard]] MOE4_HOST_DEVICE const std::byte* expert(int index) const {
    return packed + index * layout.bytes();
  }
};

/// Enqueues the packing of weights that are on the device.
void pack_expert(const Problem& problem, const ExpertWeights& weights, std::byte* packed,
                 Stream stream);

/// Turns the sort's tiles into both products' groups.
void describe_groups(const Problem& problem, const Job& job, const Call& call);

/// Rounds each slot's token to FP4, as the up product's operand.
void quantize_tokens(const Problem& problem, const Job& job, const Call& call);

/// Activates the up product's sums and rounds them to FP4, as the down product's operand.
void quantize_activated(const Problem& problem, const Job& job, const Call& call);

/// Writes the output from the down product's sums.
void combine_sums(const Problem& problem, const Job& job, const Call& call);

}  // namespace moe4::cuda::blackwell
