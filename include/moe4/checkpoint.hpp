#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "moe4/weights.hpp"

namespace moe4 {

/// What a checkpoint's configuration and its files' headers say. A layer whose files are absent is
/// taken to be as the configuration declares.
struct CheckpointInfo {
  std::string family;            ///< Such as "gpt_oss".
  std::string dialect;           ///< Who laid out the quantised tensors, such as "modelopt".
  LayerSpec spec;                ///< Of the first layer present. Others may have the other format.
  int router_input = 0;          ///< Its width: `spec.hidden`, unless the experts are latent.
  std::vector<int> moe_layers;   ///< The layers that have FP4 experts, in order.
  std::vector<int> hash_layers;  ///< Those of them that route by token id.
  std::vector<int> present_layers;  ///< Those of them whose first expert is in a sound file.
  int64_t bytes = 0;                ///< The codes and block scales of all `moe_layers`.
};

/// A model's files. Several threads may share one.
class Checkpoint {
 public:
  /// Opens a Hugging Face folder or a GGUF file. A folder needs only its configuration so far.
  explicit Checkpoint(const std::filesystem::path& path);

  /// The first call reads the header of every shard, which `layer` has no need to.
  [[nodiscard]] const CheckpointInfo& info() const;

  /// Views of one MoE layer in the mapped files, which stay mapped while the result lives. Only
  /// the files that hold this layer need to exist.
  [[nodiscard]] LayerWeights layer(int index) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace moe4
