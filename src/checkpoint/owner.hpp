#pragma once

#include <memory>
#include <utility>

namespace moe4 {

/// Allocates an uninitialised array, which `owner` then keeps alive along with what it had.
template <class T>
T* add_buffer(std::shared_ptr<const void>& owner, size_t count) {
  auto buffer = std::make_unique_for_overwrite<T[]>(count);  // NOLINT(*-avoid-c-arrays)
  T* const data = buffer.get();
  owner = std::make_shared<std::pair<std::shared_ptr<const void>, decltype(buffer)>>(
      std::move(owner), std::move(buffer));
  return data;
}

}  // namespace moe4
