#pragma once

#include <cstdint>

#include "portable.hpp"

namespace moe4::cuda {

/// slot / top_k without a division. Exact for a chunk's at most 2^20 slots.
class TokenOfSlot {
 public:
  explicit TokenOfSlot(int top_k) : reciprocal_(ceil_div(uint32_t{1} << 31, top_k)) {}

  MOE4_HOST_DEVICE int operator()(uint32_t slot) const {
    return static_cast<int>(uint64_t{slot << 1} * reciprocal_ >> 32);
  }

 private:
  uint32_t reciprocal_;
};

}  // namespace moe4::cuda
