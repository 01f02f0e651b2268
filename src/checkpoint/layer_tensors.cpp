#include "checkpoint/layer_tensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "layer/validation.hpp"

namespace moe4 {
namespace {

// A family's names differ between its own release, transformers and each quantiser, so every
// spelling is tried for every family.
constexpr std::array kLayerLists{"model.layers",
                                 "model.language_model.layers",
                                 "language_model.model.layers",
                                 "language_model.model.blocks",
                                 "language_model.layers",
                                 "backbone.layers",
                                 "language_model.backbone.layers",
                                 "layers",
                                 "block",
                                 "blk"};
constexpr std::array kBlocks{"mlp.", "block_sparse_moe.", "ffn.", "feed_forward.", "mixer.", "moe.",
                             ""};
constexpr std::array kExperts{"experts.", "mlp2_", "ffn_down_exps."};

/// Left by calibration, or about activations only.
constexpr std::array kHarmlessEndings{".weight_shape", "._amax", ".output_scale",
                                      ".input_zero_point"};

}  // namespace

LayerTensors::LayerTensors(const TensorStore& store, int layer) : store_(store) {
  for (const char* list : kLayerLists) {
    layer_prefix_ = fmt::format("{}.{}.", list, layer);
    for (const char* block : kBlocks) {
      block_prefix_ = layer_prefix_ + block;
      for (const char* experts : kExperts) {
        if (store.has_under(block_prefix_ + experts)) return;
      }
    }
  }
  store.refuse_missing(fmt::format("tensors of layer {}'s experts", layer));
}

FoundTensor LayerTensors::take(std::string_view name) {
  const FoundTensor found = store_.get(name);
  read_.insert(found.name);
  return found;
}

std::optional<FoundTensor> LayerTensors::take_if_present(std::string_view name) {
  if (!store_.has(name)) return std::nullopt;
  return take(name);
}

void LayerTensors::refuse_unread(std::string_view prefix) const {
  for (const std::string_view name : store_.names_under(prefix)) {
    const auto ends = [&](const char* ending) { return name.ends_with(ending); };
    if (read_.contains(name) || std::ranges::any_of(kHarmlessEndings, ends)) continue;
    store_.get(name).refuse(
        "the configuration has no place for it, and leaving it out could change the result");
  }
}

Matrix view(const FoundTensor& found, const std::vector<int64_t>& shape) {
  const TensorType* type = find_type(found.tensor.type);
  if (type == nullptr) found.refuse("moe4 does not read that type");
  if (found.tensor.shape != shape) found.refuse(fmt::format("the configuration needs {}", shape));
  const int64_t elements = std::ssize(found.tensor.bytes) / size_of(type->view);
  if (elements == 0) found.refuse("cannot be empty");
  const int64_t row_bytes =
      (shape.empty() ? 1 : shape.back()) / type->block_values * type->block_bytes;
  const int64_t columns = row_bytes / size_of(type->view);
  return Matrix::dense(found.tensor.bytes.data(), type->view, elements / columns, columns);
}

Matrix view_floats(const FoundTensor& found, const std::vector<int64_t>& shape) {
  const TensorType* type = find_type(found.tensor.type);
  if (type == nullptr || std::ranges::count(kFloatTypes, type->view) == 0) {
    found.refuse("must be BF16, F16, F32 or F64");
  }
  return view(found, shape);
}

}  // namespace moe4
