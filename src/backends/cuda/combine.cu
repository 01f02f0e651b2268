#include "backends/cuda/combine.cuh"
#include "backends/cuda/tiling.hpp"

namespace moe4::cuda {
namespace {

struct TileResults {
  /// In bytes, among all the results.
  struct Row {
    uint32_t first_unit;
    uint32_t slab_stride;
  };

  const std::byte* results;
  const SlotPosition* positions;
  int row_bytes;

  __device__ Row row_of(int slot) const {
    const auto [first_row, width, index] = positions[slot];
    return {static_cast<uint32_t>(first_row * row_bytes + result_unit_offset(index, 0)),
            static_cast<uint32_t>(width * kSlabRows * 2)};
  }

  __device__ static bool exists(Row row) { return row.slab_stride != 0; }

  __device__ const void* address(Row row, uint32_t unit) const {
    return results + ((row.first_unit ^ unit % 8 * kUnitBytes) + unit / 8 * row.slab_stride);
  }

  __device__ static float finish(Row /*row*/, int /*column*/, float value) { return value; }
};

}  // namespace

void combine_tiles(const Problem& problem, const Job& job, const TiledCall& call) {
  combine(
      problem, job,
      TileResults{call.scratch.results, call.scratch.positions, call.layout.padded_hidden() * 2});
}

}  // namespace moe4::cuda
