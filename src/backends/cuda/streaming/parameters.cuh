#pragma once

#include "backends/cuda/slot_reader.cuh"
#include "backends/cuda/tokens.cuh"

namespace moe4::cuda {

/// What both launches of the path for few tokens read.
struct StreamingCall {
  const std::byte* packed;
  PackedLayout layout;
  SlotReader slots;
  TokenReader x;
  /// [slots, strips, down chunks, 8]: the down product's sums over each chunk, before the
  /// row factors. A word holds a strip's rows g and g + 8 as BF16.
  uint32_t* partials;
  int group_size;
  int block_bits;  ///< Log2 of the blocks that take a slice.
  int warp_bits;   ///< Log2 of the warps in a block.
  bool weights_on_input;
  Activation activation;
  Matrix out;

  __device__ int words_per_strip() const { return layout.down.chunks * kStripRows / 2; }

  __device__ uint32_t* partials_of(int slot, int strip, int chunk) const {
    return partials + (slot * layout.down.slabs * kSlabStrips + strip) * words_per_strip() +
           chunk * kStripRows / 2;
  }
};

}  // namespace moe4::cuda
