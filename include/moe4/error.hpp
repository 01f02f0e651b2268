#pragma once

#include <stdexcept>
#include <string>

namespace moe4 {

enum class ErrorKind {
  invalid_argument,  ///< The caller passed something that cannot be right.
  unsupported,       ///< A valid request that this build or device cannot serve.
  checkpoint,        ///< A file is missing, damaged or of a kind that moe4 does not read.
  out_of_memory,
  device,  ///< The CUDA driver or runtime failed.
};

/// What moe4 throws. The message names the field, the value found and what would work.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace moe4
