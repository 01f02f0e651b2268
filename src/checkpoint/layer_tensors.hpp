// Finds one layer among a checkpoint's tensors, and views them as matrices.
#pragma once

#include <optional>
#include <unordered_set>

#include "checkpoint/tensors.hpp"

namespace moe4 {

/// Remembers which tensors were read, so that one that would change the result is never passed by.
class LayerTensors {
 public:
  LayerTensors(const TensorStore& store, int layer);

  [[nodiscard]] const TensorStore& store() const { return store_; }
  /// What the names of the layer's tensors start with, such as "model.layers.3.".
  [[nodiscard]] const std::string& layer_prefix() const { return layer_prefix_; }
  /// Likewise for its MoE block, such as "model.layers.3.mlp.".
  [[nodiscard]] const std::string& block_prefix() const { return block_prefix_; }

  FoundTensor take(std::string_view name);
  std::optional<FoundTensor> take_if_present(std::string_view name);
  void refuse_unread(std::string_view prefix) const;

 private:
  const TensorStore& store_;
  std::string layer_prefix_;
  std::string block_prefix_;
  std::unordered_set<std::string_view> read_;
};

/// Views a tensor of exactly this shape as a matrix whose columns are the last dimension.
Matrix view(const FoundTensor& found, const std::vector<int64_t>& shape);

/// Likewise, refusing any but a floating-point type of 16 bits or more.
Matrix view_floats(const FoundTensor& found, const std::vector<int64_t>& shape);

}  // namespace moe4
