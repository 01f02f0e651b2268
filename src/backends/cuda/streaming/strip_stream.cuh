// One warp's weights, on their way from global memory through a ring in shared memory.
#pragma once

#include "backends/cuda/tokens.cuh"

namespace moe4::cuda {

/// A piece is one strip of one chunk. A slot of the ring holds several: their codes, then their
/// scales.
inline constexpr int kSlotPieces = 4;
inline constexpr int kRingDepth = 2;
inline constexpr int kRingSlotBytes = kSlotPieces * (kStripCodeBytes + kMaxStripScaleBytes);
inline constexpr int kRingBytes = kRingDepth * kRingSlotBytes;

/// The same strip of `count` tiles, `stride` bytes apart.
struct PieceRun {
  const std::byte* first_tile;
  int strip_in_slab;
  int stride;
  int count;
};

/// Streams one run of pieces and then a second, with no pause between them.
template <CodeOrder kOrder>
class StripStream {
 public:
  __device__ StripStream(const PackedLayout& layout, std::byte* ring, const PieceRun& first,
                         const PieceRun& second)
      : layout_(layout),
        first_slot_(opaque(shared_address(ring) + lane_index() * kUnitBytes)),
        slot_(first_slot_),
        codes_to_scales_(opaque(kSlotPieces * kStripCodeBytes +
                                layout.lane_scale_offset(lane_index()) -
                                lane_index() * kUnitBytes)),
        second_(second) {
    aim(first);
#pragma unroll 1
    for (int slot = 0; slot < kRingDepth; ++slot) request();
  }

  /// Calls use(i, piece) for each piece of the next run.
  template <class Use>
  __device__ __forceinline__ void consume(int count, Use use) {
#pragma unroll 1
    for (int first = 0; first < count; first += kSlotPieces) {
      wait_for_copies<kRingDepth - 1>();
      __syncwarp();
      Piece pieces[kSlotPieces];
#pragma unroll
      for (int i = 0; i < kSlotPieces; ++i) pieces[i] = read(i);
      __syncwarp();
      request();
      // Without a branch between them, the pieces' chains of instructions overlap.
      if (first + kSlotPieces <= count) {
#pragma unroll
        for (int i = 0; i < kSlotPieces; ++i) use(first + i, pieces[i]);
      } else {
#pragma unroll
        for (int i = 0; i < kSlotPieces - 1; ++i) {
          if (first + i < count) use(first + i, pieces[i]);
        }
      }
    }
  }

  /// A lane's part of a piece.
  struct Piece {
    uint4 codes;
    uint32_t scales;

    __device__ __forceinline__ void multiply(const LaneColumns& columns, float (&sums)[4]) const {
      const Fragments<2> halves[] = {decode_to_bf16<kOrder>(codes.x, codes.y, scales),
                                     decode_to_bf16<kOrder>(codes.z, codes.w, scales)};
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        multiply_step(sums, halves[step / 2].steps[step % 2], columns.pairs[2 * step],
                      columns.pairs[2 * step + 1]);
      }
    }
  };

 private:
  static constexpr int kScaleLanes = kMaxStripScaleBytes / kUnitBytes;

  __device__ __forceinline__ Piece read(int which) const {
    return {load_shared<uint4>(slot_ + which * kStripCodeBytes),
            layout_.scale_codec.decode(
                load_shared<uint16_t>(slot_ + codes_to_scales_ + which * kMaxStripScaleBytes))};
  }

  __device__ __forceinline__ void aim(const PieceRun& run) {
    const int lane = lane_index();
    codes_ = run.first_tile + (run.strip_in_slab * kStripCodeBytes + lane * kUnitBytes);
    scales_ = run.first_tile +
              (lane / kScaleLanes * run.stride + layout_.scales_offset(run.strip_in_slab) +
               lane % kScaleLanes * kUnitBytes);
    stride_ = run.stride;
    left_ = run.count;
  }

  /// Starts the next pieces, if there are any, towards the current slot, and moves on.
  __device__ __forceinline__ void request() {
    if (left_ <= 0 && !on_second_) {
      aim(second_);
      on_second_ = true;
    }

#pragma unroll
    for (int i = 0; i < kSlotPieces; ++i, codes_ += stride_) {
      if (i < left_) stream_unit_async(slot_ + i * kStripCodeBytes, codes_);
    }
    if (scale_piece_ < left_) stream_unit_async(slot_ + kSlotPieces * kStripCodeBytes, scales_);
    commit_copies();
    scales_ += kSlotPieces * stride_;
    left_ -= kSlotPieces;
    slot_ =
        slot_ == first_slot_ + kRingBytes - kRingSlotBytes ? first_slot_ : slot_ + kRingSlotBytes;
  }

  /// Which of a slot's pieces this lane copies scales for; for many lanes, none.
  __device__ int scale_piece() const {
    const int lane = lane_index();
    const bool copies = lane < kSlotPieces * kScaleLanes &&
                        lane % kScaleLanes * kUnitBytes < layout_.strip_scale_bytes;
    return opaque(copies ? lane / kScaleLanes : kMaxWidth);
  }

  const PackedLayout& layout_;
  uint32_t first_slot_;  ///< The shared address of this lane's codes in the first slot.
  uint32_t slot_;        ///< The same in the current slot.
  uint32_t codes_to_scales_;
  int scale_piece_ = scale_piece();
  PieceRun second_;
  bool on_second_ = false;
  const std::byte* codes_;
  const std::byte* scales_;
  uint32_t stride_;
  int left_;
};

}  // namespace moe4::cuda
