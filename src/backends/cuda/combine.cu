#include "backends/cuda/combine.cuh"
#include "backends/cuda/tiling.hpp"

namespace moe4::cuda {
namespace {

struct TileResults {
  using Position = SlotPosition;

  TiledCall call;

  __device__ Position position_of(int slot) const { return call.scratch.positions[slot]; }
  __device__ static bool exists(Position position) { return position.width != 0; }

  __device__ const void* address(Position position, int unit) const {
    const auto [first_row, width, index] = position;
    return call.results_of(first_row) + unit / 8 * width * 8 * kUnitBytes +
           result_unit_offset(index, unit % 8);
  }

  __device__ static float finish(Position /*position*/, int /*column*/, float value) {
    return value;
  }
};

}  // namespace

void combine_tiles(const Problem& problem, const Job& job, const TiledCall& call) {
  combine(problem, job, TileResults{call});
}

}  // namespace moe4::cuda
