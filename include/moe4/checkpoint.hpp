#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "moe4/weights.hpp"

namespace moe4 {

/// What a checkpoint's configuration says. No weight is read to learn it.
struct CheckpointInfo {
  std::string family;           ///< Such as "gpt_oss".
  std::string dialect;          ///< Who laid out the quantised tensors, such as "modelopt".
  LayerSpec spec;               ///< Of the first of `moe_layers`. Others may have the other format.
  int router_input = 0;         ///< The router's input width: `spec.hidden` unless it is latent.
  std::vector<int> moe_layers;  ///< The layers that have FP4 experts, in order.
  std::vector<int> hash_layers;  ///< Those of them that route by token id.
  int64_t bytes = 0;             ///< The codes and block scales of all of them.
};

/// A model's files. Several threads may share one.
class Checkpoint {
 public:
  /// Opens a Hugging Face folder or a GGUF file. A folder needs only its configuration so far.
  explicit Checkpoint(const std::filesystem::path& path);

  [[nodiscard]] const CheckpointInfo& info() const;

  /// Views of one MoE layer in the mapped files, which stay mapped while the result lives. Only
  /// the files that hold this layer need to exist.
  [[nodiscard]] LayerWeights layer(int index) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace moe4
