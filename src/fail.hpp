#pragma once

#include <fmt/format.h>

#include "moe4/error.hpp"

namespace moe4 {

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> message, Args&&... args) {
  throw Error(kind, fmt::format(message, std::forward<Args>(args)...));
}

/// Refuses a caller's argument unless `condition` holds.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail(ErrorKind::invalid_argument, message, std::forward<Args>(args)...);
}

}  // namespace moe4
