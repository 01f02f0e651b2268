// Views of Python's tensors, and the memory and streams of the framework that owns them.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include "moe4/matrix.hpp"
#include "moe4/spec.hpp"

namespace moe4::binding {

namespace nb = nanobind;

/// How a tensor's dimensions become a Matrix's two.
enum class Shape {
  matrix,  ///< The last gives the columns, and all the others the rows.
  row,     ///< It has one.
  column,  ///< All give the rows.
};

// Each view lasts as long as the tensor's memory. None gives an absent Matrix.
Matrix input(const char* name, nb::handle tensor, Shape shape = Shape::matrix);
Matrix output(const char* name, nb::handle tensor, Shape shape = Shape::matrix);

/// These two take the narrow type that the bytes stand for, as well as plain bytes.
Matrix codes_input(nb::handle tensor);
Matrix scales_input(nb::handle tensor, Format format);

/// Torch, for one device. Its methods need the GIL, but the memory may be released without it.
class Framework {
 public:
  /// `allocate(bytes)` returns a tensor of `tensor_type`, and `stream()` the current stream.
  Framework(nb::handle tensor_type, nb::callable allocate, nb::callable stream);

  [[nodiscard]] Memory allocate(size_t bytes, Device device) const;
  [[nodiscard]] Stream stream() const;

 private:
  const DLPackExchangeAPI* exchange_;
  nb::callable allocate_;
  nb::callable stream_;
};

}  // namespace moe4::binding
