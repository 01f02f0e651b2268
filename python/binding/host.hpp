#pragma once

#include <optional>

#include "layer/validation.hpp"
#include "tensors.hpp"

namespace moe4::binding {

/// Where a layer's memory and streams come from: a framework, or else moe4 itself.
struct Host {
  std::optional<Framework> framework;
  Device device;

  [[nodiscard]] Stream stream() const { return framework ? framework->stream() : nullptr; }

  [[nodiscard]] Allocator allocator() const {
    if (!framework) return allocate;
    return [this](size_t bytes, Device where) {
      const nb::gil_scoped_acquire gil;
      return framework->allocate(bytes, where);
    };
  }

  /// Calls body(context) without the GIL, on the current stream. `bytes` of scratch are borrowed
  /// unless the caller brought some.
  void call(size_t bytes, nb::handle scratch, std::string_view tactic, auto body) const {
    CallContext context{.stream = stream(), .tactic = tactic};
    Memory borrowed;
    if (!scratch.is_none()) {
      const Matrix given = output("scratch", scratch, Shape::row);
      expect("scratch", given, 1, given.columns, kByteTypes, device);
      expect_contiguous("scratch", given);
      context.scratch = {static_cast<std::byte*>(given.data), static_cast<size_t>(given.columns)};
    } else if (framework) {
      borrowed = framework->allocate(bytes, device);
      context.scratch = {borrowed.get(), bytes};
    }
    const nb::gil_scoped_release unlocked;
    body(context);
  }
};

template <class T>
struct Hosted {
  T value;
  Host host;
};

template <class Body>
auto without_gil(Body body) {
  const nb::gil_scoped_release unlocked;
  return body();
}

}  // namespace moe4::binding
