// Moving matrices between layouts and devices. These wait for their copies.
#pragma once

#include <vector>

#include "moe4/matrix.hpp"

namespace moe4 {

/// The bytes from a matrix's lowest address to its highest.
struct Extent {
  std::byte* begin = nullptr;
  std::byte* end = nullptr;
};

Extent extent_of(const Matrix& matrix);

/// Copies a host matrix with any strides into contiguous host memory.
void copy_dense(void* to, const Matrix& from);

/// A view that the CPU can read: the matrix itself, or a copy that `keep` then owns.
Matrix on_host(const Matrix& matrix, std::vector<Memory>& keep, Stream stream);

}  // namespace moe4
