#pragma once

#include <cstddef>
#include <cstdint>

#include "portable.hpp"

namespace moe4 {

/// Carves aligned arrays out of a buffer. With no buffer it only adds up their sizes, so that one
/// function can both size a workspace and lay it out.
class Arena {
 public:
  explicit Arena(std::byte* buffer = nullptr, size_t alignment = 256)
      : start_(round_up(reinterpret_cast<uintptr_t>(buffer), alignment)), alignment_(alignment) {}

  template <class T>
  T* take(size_t count) {
    const uintptr_t address = start_ + used_;
    used_ += round_up(count * sizeof(T), alignment_);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  /// What a buffer of any alignment needs for the arrays taken so far.
  [[nodiscard]] size_t bytes() const { return used_ + alignment_; }

 private:
  uintptr_t start_;
  size_t alignment_;
  size_t used_ = 0;
};

}  // namespace moe4
