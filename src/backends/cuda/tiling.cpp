#include "backends/cuda/tiling.hpp"

#include "layer/arena.hpp"

namespace moe4::cuda {

TiledScratch::TiledScratch(const Problem& problem, int64_t tokens, std::byte* buffer) {
  const PackedLayout layout(problem);
  const int64_t slots = tokens * problem.spec.top_k;
  const int64_t rows = most_rows(slots, problem.local_experts);
  const bool fp8 = problem.activations == Precision::fp8;
  input_pitch = layout.padded_hidden() * 2;
  max_tiles = most_tiles(slots, problem.local_experts, kMinTileTokens);

  Arena arena(buffer);
  SortScratch::operator=({slots, problem.local_experts, max_tiles, arena});
  up_scales = arena.take<float>(slots);
  down_scales = arena.take<float>(fp8 ? rows : 0);

  inputs = arena.take<std::byte>(tokens * input_pitch);
  intermediate = arena.take<std::byte>(rows * layout.padded_intermediate() * 2);
  quantized = arena.take<std::byte>(fp8 ? rows * layout.padded_intermediate() : 0);
  results = arena.take<std::byte>(rows * layout.padded_hidden() * 2);
  bytes = arena.bytes();
}

}  // namespace moe4::cuda
