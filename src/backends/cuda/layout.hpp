// How the Hopper and Ampere kernels lay out an expert's weights.
//
// A matrix is cut into slabs of 64 rows, and a slab into chunks of 64 columns. A slab's chunk is a
// tile: four strips of 16 rows, one for each warp of a warpgroup, and then their scales. In a
// strip, lane 4g + t holds rows g and g + 8 at columns 16t to 16t + 15 of the chunk. That is one
// block of NVFP4, or half of one of MXFP4, so a lane needs one scale a row, and one main loop
// serves both.
#pragma once

#include <cstdint>

#include "backends/backend.hpp"
#include "backends/cuda/scale_codec.hpp"

namespace moe4::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kSlabRows = 64;
inline constexpr int kStripRows = 16;
inline constexpr int kSlabStrips = kSlabRows / kStripRows;
inline constexpr int kChunkColumns = 64;
inline constexpr int kLaneColumns = 16;
inline constexpr int kStripCodeBytes = kStripRows * kChunkColumns / 2;
inline constexpr int kTileCodeBytes = kSlabStrips * kStripCodeBytes;
inline constexpr int kMaxStripScaleBytes = kStripRows * kChunkColumns / block_size(Format::nvfp4);
inline constexpr int kMaxTileBytes = kTileCodeBytes + kSlabStrips * kMaxStripScaleBytes;

inline constexpr int kFlagAlignment = 128;  ///< Keeps the tiles that follow on whole cache lines.

/// Where the bits of a lane's codes go. See codes.cuh.
enum class CodeOrder {
  scattered,  ///< The cheapest to decode to BF16.
  nibbles,    ///< Decodes to FP8 too.
};

/// One of an expert's two matrices. Offsets are bytes from the start of the expert.
struct MatrixLayout {
  int slabs = 0;
  int chunks = 0;
  int64_t tiles = 0;       ///< [chunks, slabs] of tiles, so that one copy fetches a run of slabs.
  int64_t row_scales = 0;  ///< A float for each row, which multiplies its sums.
  int64_t biases = 0;      ///< A float for each row; 0 if the layer has none.
  /// A byte for each slab: whether one E4M3 for each weight would lose too much, so that FP8
  /// products must add a second. 0 unless the layer is NVFP4 and allows FP8.
  int64_t two_terms = 0;
};

struct PackedLayout {
  Format format = Format::mxfp4;
  CodeOrder order = CodeOrder::scattered;
  ScaleCodec scale_codec;
  bool gated = true;
  int strip_scale_bytes = 0;
  int tile_bytes = 0;
  /// With a gate, each strip holds 8 gate rows and then the 8 up rows of the same features, so
  /// that the activation stays within a lane.
  MatrixLayout up;
  MatrixLayout down;
  int64_t expert_bytes = 0;

  PackedLayout() = default;

  explicit PackedLayout(const Problem& problem)
      : format(problem.spec.format),
        order(problem.activations == Precision::fp8 ? CodeOrder::nibbles : CodeOrder::scattered),
        scale_codec(format),
        gated(problem.spec.activation.gated()),
        strip_scale_bytes(kStripRows * kChunkColumns / block_size(format)),
        tile_bytes(kTileCodeBytes + kSlabStrips * strip_scale_bytes) {
    up.chunks = down.slabs = ceil_div(problem.spec.hidden, kChunkColumns);
    down.chunks = ceil_div(problem.spec.intermediate, kChunkColumns);
    up.slabs = down.chunks * (gated ? 2 : 1);
    const auto take = [&](int64_t bytes) { return (expert_bytes += bytes) - bytes; };
    for (MatrixLayout* matrix : {&up, &down}) {
      const int64_t floats = int64_t{matrix->slabs} * kSlabRows * sizeof(float);
      matrix->tiles = take(int64_t{matrix->slabs} * matrix->chunks * tile_bytes);
      matrix->row_scales = take(floats);
      if (problem.spec.has_bias) matrix->biases = take(floats);
      if (order == CodeOrder::nibbles && format == Format::nvfp4)
        matrix->two_terms = take(round_up(matrix->slabs, kFlagAlignment));
    }
  }

  [[nodiscard]] MOE4_HOST_DEVICE int padded_hidden() const { return up.chunks * kChunkColumns; }
  [[nodiscard]] MOE4_HOST_DEVICE int padded_intermediate() const {
    return down.chunks * kChunkColumns;
  }

  [[nodiscard]] MOE4_HOST_DEVICE int64_t tile_offset(const MatrixLayout& matrix, int slab,
                                                     int chunk) const {
    return matrix.tiles + int64_t{chunk * matrix.slabs + slab} * tile_bytes;
  }

  /// Within a tile, where a strip's scales start.
  [[nodiscard]] MOE4_HOST_DEVICE int scales_offset(int strip_in_slab) const {
    return kTileCodeBytes + strip_in_slab * strip_scale_bytes;
  }

  /// Within a strip's scales, where a lane finds the bytes for its two rows.
  [[nodiscard]] MOE4_HOST_DEVICE int lane_scale_offset(int lane) const {
    return format == Format::mxfp4 ? lane / 2 * 2 : lane * 2;
  }

  /// The intermediate feature that a row of the up matrix computes. Eight consecutive rows make one
  /// operand unit of the down product.
  [[nodiscard]] MOE4_HOST_DEVICE int feature_of_up_row(int row) const {
    const int unit = gated ? row / 16 : row / 8;
    return unit / 8 * kChunkColumns + row % 8 / 2 * kLaneColumns + unit % 8 * 2 + row % 2;
  }
};

/// Tensor cores read tokens in units of 16 bytes. To match the lanes' columns, BF16 unit u of a
/// chunk holds columns 16t + 2u and 16t + 2u + 1, for t from 0 to 3. FP8 unit u holds columns
/// 16t + 8(u / 2) + u % 2 + {0, 2, 4, 6}.
inline constexpr int kUnitBytes = 16;

/// A panel is 128 bytes of each token: four tensor-core steps.
inline constexpr int kPanelBytes = 128;
inline constexpr int kPanelUnits = kPanelBytes / kUnitBytes;

}  // namespace moe4::cuda
