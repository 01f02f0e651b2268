#include "backends/cuda/pack.hpp"

#include "backends/cuda/launch.cuh"
#include "backends/cuda/warp.cuh"

namespace moe4::cuda {
namespace {

struct PackParameters {
  PackedLayout layout;
  Fp4Matrix gate;
  Fp4Matrix up;
  Fp4Matrix down;
  std::byte* packed;
};

/// A lane's 16 columns of one row, with the scale as mantissa * 2^exponent and its sign moved into
/// the codes.
struct SourceBlock {
  uint64_t codes = 0;
  float mantissa = 1;
  int exponent = 0;

  __device__ bool is_zero() const { return (codes & 0x7777777777777777) == 0; }
};

/// One row of the source. Rows and columns past its edges read as zeros.
struct SourceRow {
  const Fp4Matrix& matrix;
  int row;
  Format format;

  __device__ bool exists() const { return row < matrix.codes.rows; }

  __device__ SourceBlock block(int column) const {
    SourceBlock result;
    if (!exists() || column >= 2 * matrix.codes.columns) return result;
    const int index = column / (format == Format::mxfp4 ? 32 : 16);
    const float scale = decode_scale(format, read_element<uint8_t>(matrix.scales, row, index));
    if (scale == 0) return result;
#pragma unroll
    for (int i = 0; i < kLaneColumns / 2; ++i) {
      result.codes |= uint64_t{read_element<uint8_t>(matrix.codes, row, column / 2 + i)} << (8 * i);
    }
    if (scale < 0) result.codes ^= 0x8888888888888888;
    result.mantissa = 2 * frexpf(fabsf(scale), &result.exponent);
    --result.exponent;
    return result;
  }

  /// Zero blocks do not count: producers give them arbitrary scales.
  __device__ int top_exponent(int chunks, int lane) const {
    int top = -127;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const SourceBlock found = block(chunk * kChunkColumns + lane % 4 * kLaneColumns);
      if (!found.is_zero()) top = max(top, found.exponent);
    }
    top = max(top, __shfl_xor_sync(kWholeWarp, top, 1));
    return max(top, __shfl_xor_sync(kWholeWarp, top, 2));
  }
};

__device__ SourceRow source_row(const PackParameters& p, bool down, int row) {
  if (down) return {p.down, row, p.layout.format};
  const bool gate = p.layout.gated && row % kStripRows < 8;
  return {gate ? p.gate : p.up, p.layout.feature_of_up_row(row), p.layout.format};
}

/// How much of a slab's NVFP4 weights rounding to E4M3 would lose.
class Fp8Loss {
 public:
  __device__ void add(const ScaleCodec& codec, uint32_t scale_byte, uint64_t codes) {
    for (int i = 0; i < kLaneColumns; ++i, codes >>= 4) {
      const float weight = fp8_weight(codec, scale_byte, codes);
      const float lost = fp8_remainder(weight);
      excess_ += lost * lost - kTolerated * kTolerated * weight * weight;
    }
  }

  /// The whole block calls this.
  __device__ bool too_large() const {
    __shared__ float strips[kSlabStrips];
    const float strip = warp_sum(excess_);
    if (lane_index() == 0) strips[threadIdx.x / kWarpSize] = strip;
    __syncthreads();
    return strips[0] + strips[1] + strips[2] + strips[3] > 0;
  }

 private:
  /// Evenly spread scales lose 2.2%. Past this, three matrices and FP8 tokens would exceed 6.5%.
  static constexpr float kTolerated = 0.025F;
  float excess_ = 0;
};

/// A block packs a slab, and each of its warps a strip.
template <CodeOrder kOrder>
__global__ void pack_kernel(const __grid_constant__ PackParameters p) {
  const PackedLayout& layout = p.layout;
  const bool down = blockIdx.x >= layout.up.slabs;
  const MatrixLayout& matrix = down ? layout.down : layout.up;
  const int slab = blockIdx.x - (down ? layout.up.slabs : 0);
  const int warp = warp_index();
  const int lane = lane_index();
  const int first_row = slab * kSlabRows + warp * kStripRows + lane / 4;
  const SourceRow rows[] = {source_row(p, down, first_row), source_row(p, down, first_row + 8)};
  wait_for_predecessor();

  int top[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const SourceRow& row = rows[half];
    top[half] = row.top_exponent(matrix.chunks, lane);
    if (lane % 4 != 0) continue;
    const auto store = [&](int64_t offset, float value) {
      reinterpret_cast<float*>(p.packed + offset)[first_row + 8 * half] = value;
    };
    store(matrix.row_scales,
          ldexpf(row.matrix.global_scale, top[half] - ScaleCodec::kDecodedExponent));
    if (matrix.biases != 0) {
      const bool has_bias = row.exists() && row.matrix.bias.columns != 0;
      store(matrix.biases, has_bias ? load_float(row.matrix.bias, 0, row.row) : 0);
    }
  }

  const ScaleCodec& codec = layout.scale_codec;
  Fp8Loss loss;
  for (int chunk = 0; chunk < matrix.chunks; ++chunk) {
    const int column = chunk * kChunkColumns + lane % 4 * kLaneColumns;
    const SourceBlock a = rows[0].block(column);
    const SourceBlock b = rows[1].block(column);
    const uint2 low = pack_codes<kOrder>(a.codes, b.codes);
    const uint2 high = pack_codes<kOrder>(a.codes >> 32, b.codes >> 32);
    std::byte* tile = p.packed + layout.tile_offset(matrix, slab, chunk);
    reinterpret_cast<uint4*>(tile)[threadIdx.x] = {low.x, low.y, high.x, high.y};
    const uint32_t scales[] = {codec.encode(a.mantissa, top[0] - a.exponent),
                               codec.encode(b.mantissa, top[1] - b.exponent)};
    if (layout.format == Format::nvfp4 || lane % 2 == 0) {
      *reinterpret_cast<uint16_t*>(tile + layout.scales_offset(warp) +
                                   layout.lane_scale_offset(lane)) = scales[0] | scales[1] << 8;
    }
    if (matrix.two_terms != 0) {
      loss.add(codec, scales[0], a.codes);
      loss.add(codec, scales[1], b.codes);
    }
  }
  if (matrix.two_terms == 0) return;
  const bool two_terms = loss.too_large();
  // The last slab also defines the padding, so that equal weights always pack to equal bytes.
  const int bytes = slab + 1 < matrix.slabs ? 1 : round_up(matrix.slabs, kFlagAlignment) - slab;
  if (threadIdx.x < bytes) p.packed[matrix.two_terms + slab + threadIdx.x] = std::byte{two_terms};
}

}  // namespace

void pack_expert(const Problem& problem, const ExpertWeights& weights, std::byte* packed,
                 Stream stream) {
  const PackedLayout layout(problem);
  const PackParameters parameters{layout, weights.gate, weights.up, weights.down, packed};
  const Grid grid{dim3(layout.up.slabs + layout.down.slabs), kSlabStrips * kWarpSize};
  if (layout.order == CodeOrder::scattered) {
    launch<pack_kernel<CodeOrder::scattered>>(grid, parameters, problem.device, stream);
  } else {
    launch<pack_kernel<CodeOrder::nibbles>>(grid, parameters, problem.device, stream);
  }
}

}  // namespace moe4::cuda
