// A token's FP8 scale depends on all its intermediate features, which many blocks compute, so the
// quantisation is a pass of its own.
#include "backends/cuda/fp8.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/sm90/tiles.hpp"

namespace moe4::cuda::sm90 {
namespace {

constexpr int kThreads = 256;

/// Four BF16 units of a token, which become two FP8 units.
struct Quartet {
  uint4 units[4];

  __device__ Quartet(const uint4* token, int index, int width) {
#pragma unroll
    for (int i = 0; i < 4; ++i) units[i] = token[(4 * index + i) * width];
  }
};

/// Block (x, y) takes the tokens of group x of a tile. The last tiles come first: they are still in
/// L2.
__global__ __launch_bounds__(kThreads) void quantize_kernel(
    const __grid_constant__ TiledCall call) {
  __shared__ uint32_t peaks[kTokenGroup];
  // The sort ended before the up product started.
  const int tile_index = gridDim.y - 1 - blockIdx.y;
  const TokenTile tile = call.scratch.tiles[tile_index];
  const int width = tile_index < call.scratch.counters->tile_count ? tile.width() : 0;
  if (threadIdx.x < kTokenGroup) peaks[threadIdx.x] = 0;
  __syncthreads();
  wait_for_predecessor();
  release_successor();
  if (blockIdx.x * kTokenGroup >= width) return;

  const int row = blockIdx.x * kTokenGroup + threadIdx.x % kTokenGroup;
  const uint4* from = reinterpret_cast<const uint4*>(call.intermediate_of(tile.first_row)) + row;
  uint4* to = reinterpret_cast<uint4*>(call.quantized_of(tile.first_row)) + row;
  const int quartets = 2 * call.layout.down.chunks;
  const int first = threadIdx.x / kTokenGroup;
  constexpr int kStep = kThreads / kTokenGroup;

  PeakFinder peak;
  for (int index = first; index < quartets; index += kStep) {
    for (const uint4& unit : Quartet(from, index, width).units) {
      for (const uint32_t pair : {unit.x, unit.y, unit.z, unit.w}) peak.add(pair);
    }
  }
  atomicMax(&peaks[threadIdx.x % kTokenGroup], peak.bits());
  __syncthreads();

  const Fp8Quantizer quantizer(peaks[threadIdx.x % kTokenGroup]);
  if (first == 0) call.scratch.down_scales[tile.first_row + row] = quantizer.product_scale();
  for (int index = first; index < quartets; index += kStep) {
    const Quartet quartet(from, index, width);
    const auto& [a, b, c, d] = quartet.units;
    const uint2 words[] = {
        quantizer.quantize(a.x, b.x, c.x, d.x), quantizer.quantize(a.y, b.y, c.y, d.y),
        quantizer.quantize(a.z, b.z, c.z, d.z), quantizer.quantize(a.w, b.w, c.w, d.w)};
    to[2 * index * width] = {words[0].x, words[1].x, words[2].x, words[3].x};
    to[(2 * index + 1) * width] = {words[0].y, words[1].y, words[2].y, words[3].y};
  }
}

}  // namespace

void quantize_intermediate(const TiledCall& call, int most_tiles, int tile_tokens,
                           const DeviceInfo& device, Stream stream) {
  launch<quantize_kernel>({dim3(tile_tokens / kTokenGroup, most_tiles), kThreads}, call, device,
                          stream);
}

}  // namespace moe4::cuda::sm90
