#pragma once

#include "device/platform.hpp"
#include "fail.hpp"
#include "moe4/engine.hpp"

namespace moe4 {

/// A call's scratch: the caller's if there is one, or else borrowed until this goes.
class Scratch {
 public:
  Scratch(size_t bytes, Device device, const CallContext& context) : bytes_(context.scratch) {
    if (bytes_.empty()) {
      borrowed_ = platform(device.kind).borrow(bytes, device.index, context.stream);
      bytes_ = {borrowed_.get(), bytes};
    }
    require(bytes_.size() >= bytes, "scratch has {} bytes, but this call needs {}", bytes_.size(),
            bytes);
  }

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
  Memory borrowed_;
};

}  // namespace moe4
