#include "backends/cuda/tiling.hpp"

#include "layer/arena.hpp"

namespace moe4::cuda {

TiledScratch::TiledScratch(const Problem& problem, int64_t tokens, std::byte* buffer) {
  const PackedLayout layout(problem);
  const int64_t slots = tokens * problem.spec.top_k;
  const int64_t rows = slots + (kTokenGroup - 1) * std::min<int64_t>(slots, problem.local_experts);
  const bool fp8 = problem.activations == Precision::fp8;
  input_pitch = layout.padded_hidden() * 2;
  max_tiles = most_tiles(slots, problem.local_experts, kMinTileTokens);

  Arena arena(buffer);
  counters = arena.take<TileCounters>(1);
  tiles = arena.take<TokenTile>(max_tiles);
  finished_slabs = arena.take<int>(max_tiles);
  sorter_counts = arena.take<int>(size_t{kMaxSorters} * problem.local_experts);
  positions = arena.take<SlotPosition>(slots);
  row_slots = arena.take<int>(rows);
  up_scales = arena.take<float>(slots);
  down_scales = arena.take<float>(fp8 ? rows : 0);

  inputs = arena.take<std::byte>(tokens * input_pitch);
  intermediate = arena.take<std::byte>(rows * layout.padded_intermediate() * 2);
  quantized = arena.take<std::byte>(fp8 ? rows * layout.padded_intermediate() : 0);
  results = arena.take<std::byte>(rows * layout.padded_hidden() * 2);
  bytes = arena.bytes();
}

}  // namespace moe4::cuda
