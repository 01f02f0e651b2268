#pragma once

#include <type_traits>

#include "moe4/spec.hpp"

namespace moe4::cuda::blackwell {

/// Calls body(format) with the format as a compile-time constant.
template <class Body>
auto with_format(Format format, Body&& body) {
  if (format == Format::mxfp4) return body(std::integral_constant<Format, Format::mxfp4>{});
  return body(std::integral_constant<Format, Format::nvfp4>{});
}

}  // namespace moe4::cuda::blackwell
