// One warp's stream of weights, multiplied by up to 8 tokens as they arrive.
#pragma once

#include "backends/cuda/tokens.cuh"

namespace moe4::cuda {

/// A slot of the ring holds two chunks of a strip: their codes, and then their scales.
inline constexpr int kRingDepth = 4;
inline constexpr int kRingSlotBytes = 2 * (kStripCodeBytes + kMaxStripScaleBytes);
inline constexpr int kRingBytes = kRingDepth * kRingSlotBytes;

/// Part of one strip: `count` chunks from `first`.
struct StripPart {
  const std::byte* expert;
  int strip;
  int first;
  int count;
};

/// Keeps a warp's next few chunks of weights on their way into shared memory. When a part has all
/// been requested, `run_dry()` may aim at the next, so that the stream does not pause between them.
template <CodeOrder kOrder>
class StripStream {
 public:
  __device__ StripStream(const PackedLayout& layout, const MatrixLayout& matrix, std::byte* ring)
      : layout_(layout),
        matrix_(matrix),
        codes_in_ring_(opaque(shared_address(ring) + lane_index() * kUnitBytes)),
        scales_in_ring_(opaque(shared_address(ring) + 2 * kStripCodeBytes +
                               layout.lane_scale_offset(lane_index()))) {}

  __device__ __forceinline__ void aim(const StripPart& part) {
    const int lane = lane_index();
    const int in_slab = part.strip % kSlabStrips;
    const std::byte* tile =
        part.expert + layout_.tile_offset(matrix_, part.strip / kSlabStrips, part.first);
    codes_ = tile + in_slab * kStripCodeBytes + lane * kUnitBytes;
    scales_ = tile + lane / kScaleLanes * layout_.tile_bytes + layout_.scales_offset(in_slab) +
              lane % kScaleLanes * kUnitBytes;
    chunks_left_ = part.count;
  }

  template <class RunDry>
  __device__ __forceinline__ void fill(RunDry run_dry) {
#pragma unroll 1
    for (int slot = 0; slot < kRingDepth; ++slot) request(run_dry);
  }

  /// Adds the next part's products to `sums`. Lane 4g + t passes token g's row, or null.
  template <bool kPlain, class RunDry>
  __device__ __forceinline__ void multiply(const StripPart& part, const TokenReader& tokens,
                                           const uint16_t* row, float (&sums)[4], RunDry run_dry) {
    int column = part.first * kChunkColumns + lane_index() % 4 * kLaneColumns;
    // Past the end, the weights are zeros, so the token's earlier columns can stay.
    const int end =
        row != nullptr ? min((part.first + part.count) * kChunkColumns, tokens.columns()) : 0;
    LaneColumns columns[2] = {};
    const auto load_columns = [&](int which) {
      tokens.load_if<kPlain>(column < end, row, column, columns[which]);
      column += kChunkColumns;
    };
    load_columns(0);
    load_columns(1);
#pragma unroll 1
    for (int left = part.count; left > 0; left -= 2) {
      wait_for_copies<kRingDepth - 1>();
      __syncwarp();
      multiply_chunk(0, tokens.to_bf16<kPlain>(columns[0]), sums);
      load_columns(0);
      if (left > 1) multiply_chunk(1, tokens.to_bf16<kPlain>(columns[1]), sums);
      load_columns(1);
      __syncwarp();
      request(run_dry);
    }
  }

 private:
  static constexpr int kScaleLanes = kMaxStripScaleBytes / kUnitBytes;

  __device__ __forceinline__ void multiply_chunk(int which, const LaneColumns& columns,
                                                 float (&sums)[4]) const {
    const uint4 codes = load_shared<uint4>(codes_in_ring_ + offset_ + which * kStripCodeBytes);
    const uint32_t scales = layout_.scale_codec.decode(
        load_shared<uint16_t>(scales_in_ring_ + offset_ + which * kMaxStripScaleBytes));
    const Fragments<2> halves[] = {decode_to_bf16<kOrder>(codes.x, codes.y, scales),
                                   decode_to_bf16<kOrder>(codes.z, codes.w, scales)};
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      multiply_step(sums, halves[step / 2].steps[step % 2], columns.pairs[2 * step],
                    columns.pairs[2 * step + 1]);
    }
  }

  /// Starts the next two chunks, if there are any, towards the current slot, and moves on.
  template <class RunDry>
  __device__ __forceinline__ void request(RunDry run_dry) {
    if (chunks_left_ <= 0) run_dry();
    const uint32_t to = codes_in_ring_ + offset_;
    if (chunks_left_ > 0) copy_unit_async(to, codes_);
    if (chunks_left_ > 1) {
      copy_unit_async(to + kStripCodeBytes, codes_ + layout_.tile_bytes);
    }
    if (chunks_left_ > scale_chunk_) copy_unit_async(to + 2 * kStripCodeBytes, scales_);
    commit_copies();
    codes_ += 2 * layout_.tile_bytes;
    scales_ += 2 * layout_.tile_bytes;
    chunks_left_ -= 2;
    offset_ = offset_ == kRingBytes - kRingSlotBytes ? 0 : offset_ + kRingSlotBytes;
  }

  /// Which of a slot's chunks this lane copies scales for; for most lanes, neither.
  __device__ int scale_chunk() const {
    const int lane = lane_index();
    const bool copies =
        lane < 2 * kScaleLanes && lane % kScaleLanes * kUnitBytes < layout_.strip_scale_bytes;
    return opaque(copies ? lane / kScaleLanes : kMaxWidth);
  }

  const PackedLayout& layout_;
  const MatrixLayout& matrix_;
  uint32_t codes_in_ring_;
  uint32_t scales_in_ring_;
  int scale_chunk_ = scale_chunk();
  const std::byte* codes_ = nullptr;
  const std::byte* scales_ = nullptr;
  int chunks_left_ = 0;
  int offset_ = 0;
};

}  // namespace moe4::cuda
