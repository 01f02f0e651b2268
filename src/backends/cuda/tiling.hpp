// The path for many tokens: slots are sorted by expert and cut into tiles, a backend multiplies the
// tiles, and a last kernel sums each token's results.
#pragma once

#include "backends/cuda/layout.hpp"
#include "backends/cuda/sorting.hpp"
#include "backends/cuda/token_of_slot.hpp"

namespace moe4::cuda {

/// The scratch of one call. A tile of width w has w rows' worth of each array that is by rows.
struct TiledScratch : SortScratch {
  static constexpr int kMinTileTokens = 32;

  float* up_scales;         ///< For each slot, what multiplies its up product, if anything does.
  float* down_scales;       ///< For each sorted row, what multiplies its down product in FP8.
  std::byte* inputs;        ///< [tokens, input_pitch]: x in operand units.
  std::byte* intermediate;  ///< For each tile, BF16 [units, width] of operand units.
  std::byte* quantized;     ///< The same in FP8, if the layer allows FP8.
  std::byte* results;       ///< For each tile, BF16 [slabs, width, 64], as result_unit_offset says.
  int input_pitch;
  int max_tiles;
  size_t bytes;

  TiledScratch() = default;
  TiledScratch(const Problem& problem, int64_t tokens, std::byte* buffer);
};

/// Where 8 features of one token are among a slab's results. The XOR spreads a column over the
/// banks of the shared memory that the results are staged in.
MOE4_HOST_DEVICE int result_unit_offset(int token, int unit_in_slab) {
  return (token * 8 + (unit_in_slab ^ token % 8)) * kUnitBytes;
}

/// What the kernels of this path read.
struct TiledCall {
  const std::byte* packed;
  PackedLayout layout;
  TiledScratch scratch;
  Activation activation;
  TokenOfSlot token_of;
  bool weights_on_input;
  bool fp8;  ///< Whether this call multiplies in FP8.

  TiledCall(const Problem& problem, const Job& job, bool fp8)
      : packed(job.packed),
        layout(problem),
        scratch(problem, job.slots.tokens, job.scratch),
        activation(problem.spec.activation),
        token_of(job.slots.top_k),
        weights_on_input(problem.spec.weights_on_input),
        fp8(fp8) {}

  [[nodiscard]] MOE4_HOST_DEVICE std::byte* intermediate_of(int first_row) const {
    return scratch.intermediate + int64_t{first_row} * layout.padded_intermediate() * 2;
  }
  [[nodiscard]] MOE4_HOST_DEVICE std::byte* quantized_of(int first_row) const {
    return scratch.quantized + int64_t{first_row} * layout.padded_intermediate();
  }
  [[nodiscard]] MOE4_HOST_DEVICE std::byte* results_of(int first_row) const {
    return scratch.results + int64_t{first_row} * layout.padded_hidden() * 2;
  }
};

/// Sorts the slots into tiles of at most `tile_tokens`, and rewrites x as operand units.
void prepare_tiles(const Problem& problem, const Job& job, const TiledCall& call, int tile_tokens);

/// Writes the output: each token's results, weighted and summed in the order of its choices.
void combine_tiles(const Problem& problem, const Job& job, const TiledCall& call);

}  // namespace moe4::cuda
