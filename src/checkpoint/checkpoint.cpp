#include "moe4/checkpoint.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoint/dialects.hpp"
#include "checkpoint/experts.hpp"
#include "checkpoint/gguf_config.hpp"
#include "checkpoint/routers.hpp"
#include "checkpoint/safetensors.hpp"
#include "moe4/models.hpp"

namespace moe4 {

namespace fs = std::filesystem;

struct Checkpoint::State {
  fs::path path;
  Architecture model;
  Dialect dialect{"gguf"};

  explicit State(const fs::path& given) : path(given) {
    if (!is_listed(given)) refuse(given, "no such folder or file");
    std::error_code ignored;
    const bool folder = is_directory(given, ignored);
    // A folder of GGUF files often has the original model's config.json too.
    const fs::path gguf_file = !folder ? given : has_safetensors(given) ? "" : find_gguf(given);
    if (gguf_file.empty()) {
      read_configuration();
    } else {
      const Gguf gguf = open_gguf(gguf_file);
      tensors_ = gguf.tensors;
      model = read_architecture({gguf_config(gguf), tensors_->origin()});
      dialect.format = Format::nvfp4;  // The laxer, until the tensors tell.
    }
    model.spec.format = dialect.format;
    validate(model.spec, path);
    if (moe_layers().empty()) refuse(path, "has no MoE layers");
  }

  [[nodiscard]] std::vector<int> moe_layers() const {
    std::vector<int> indices;
    for (int index = 0; index < std::ssize(model.layers); ++index) {
      if (model.layers[index] != LayerKind::dense) indices.push_back(index);
    }
    return indices;
  }

  LayerWeights layer(int index) const {
    require(index >= 0 && index < std::ssize(model.layers),
            "layer is {}, but {} has layers 0 to {}", index, path.string(),
            model.layers.size() - 1);
    if (model.layers[index] == LayerKind::dense) {
      fail(ErrorKind::invalid_argument, "layer {} of {} is dense; its MoE layers are {}", index,
           path.string(), moe_layers());
    }
    const std::shared_ptr<const TensorStore> store = tensors();
    LayerTensors found(*store, index);
    LayerWeights weights = read_experts(found, model, store);
    weights.router = read_router(found, model, model.layers[index], store);
    return weights;
  }

  const CheckpointInfo& info() const {
    const std::lock_guard lock(describing_);
    if (!info_) info_ = describe();
    return *info_;
  }

 private:
  void read_configuration() {
    const fs::path config_file = path / "config.json";
    const fs::path modelopt_file = path / "hf_quant_config.json";
    const Json config = read_json(config_file);
    const Json modelopt = is_listed(modelopt_file) ? read_json(modelopt_file) : Json();
    model = read_architecture({config, config_file});
    dialect = read_dialect({config, config_file}, {modelopt, modelopt_file});
  }

  std::shared_ptr<const TensorStore> tensors() const {
    const std::lock_guard lock(opening_);
    if (!tensors_) tensors_ = open_safetensors(path);
    return tensors_;
  }

  CheckpointInfo describe() const {
    CheckpointInfo info{std::string(model.family), std::string(dialect.name), model.spec,
                        model.router_input};
    const std::shared_ptr<const TensorStore> store = tensors();
    std::vector<Format> formats;
    std::optional<int> not_fp4;
    for (const int index : moe_layers()) {
      try {
        const std::optional<Format> format = stored_format(LayerTensors(*store, index));
        if (!format) {
          not_fp4 = index;
          continue;
        }
        info.present_layers.push_back(index);
        formats.push_back(*format);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): loading the layer reports it.
      }
      info.moe_layers.push_back(index);
      if (model.layers[index] == LayerKind::hash_moe) info.hash_layers.push_back(index);
    }
    if (formats.empty() && not_fp4) layer(*not_fp4);  // Throws, saying what the experts are.

    if (!formats.empty()) info.spec.format = formats.front();
    validate(info.spec, path);
    formats.resize(info.moe_layers.size(), info.spec.format);
    for (LayerSpec spec = info.spec; const Format format : formats) {
      spec.format = format;
      info.bytes += stored_bytes(spec);
    }
    return info;
  }

  mutable std::mutex opening_;
  mutable std::shared_ptr<const TensorStore> tensors_;
  mutable std::mutex describing_;
  mutable std::optional<CheckpointInfo> info_;
};

Checkpoint::Checkpoint(const fs::path& path) : state_(std::make_shared<State>(path)) {}

const CheckpointInfo& Checkpoint::info() const { return state_->info(); }

LayerWeights Checkpoint::layer(int index) const { return state_->layer(index); }

}  // namespace moe4
