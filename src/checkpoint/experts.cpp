#include "checkpoint/experts.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <variant>

#include "checkpoint/dialects.hpp"
#include "checkpoint/gguf.hpp"
#include "checkpoint/owner.hpp"
#include "format/elements.hpp"

namespace moe4 {
namespace {

/// The modules of a layer's experts, after the block's prefix. "{}" is an expert's id; without it,
/// all the experts are stacked in one tensor. If `gate` is empty, `up` has both matrices.
struct Modules {
  std::string_view gate;
  std::string_view up;
  std::string_view down;

  [[nodiscard]] bool stacked() const { return up.find('{') == std::string_view::npos; }
};

constexpr auto kModules = std::to_array<Modules>({
    {"experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"},
    {"experts.{}.w1", "experts.{}.w3", "experts.{}.w2"},
    {"", "experts.{}.gate_up_proj", "experts.{}.down_proj"},
    {"", "experts.gate_up_proj", "experts.down_proj"},
    {"", "mlp1", "mlp2"},
    {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"},
    {"", "ffn_gate_up_exps", "ffn_down_exps"},
});

enum class Storage : uint8_t {
  rows,        ///< [out, in / 2]
  blocks,      ///< [out, in / 32, 16]
  transposed,  ///< [in / 2, out], and the scales likewise.
  ggml,        ///< [out, in] of a type that holds its own scales.
};

/// The tensors of one module, after its name. Those that a producer never writes are empty.
struct Suffixes {
  std::string_view codes;
  std::string_view scales;
  std::string_view bias;
  std::string_view global_scale;
  std::string_view input_scale;
  Storage storage = Storage::rows;
  bool reciprocal = false;  ///< The two global scales divide.
};

constexpr auto kSuffixes = std::to_array<Suffixes>({
    // compressed-tensors
    {".weight_packed", ".weight_scale", ".bias", ".weight_global_scale", ".input_global_scale",
     Storage::rows, true},
    // ModelOpt and Quark, whose NVFP4 differs in one name
    {".weight", ".weight_scale", ".bias", ".weight_scale_2", ".input_scale"},
    {".weight", ".weight_scale", ".bias", ".weight_scale_2", ".input_scale_2"},
    // ModelOpt's stacks
    {"", "_weight_scale", "_bias", "_weight_scale_2", "_input_scale", Storage::transposed},
    // DeepSeek-V4, and the same as transformers names it
    {".weight", ".scale", ".bias"},
    {".weight", ".weight_scale_inv", ".bias"},
    // gpt-oss, and its original/ folder
    {"_blocks", "_scales", "_bias", "", "", Storage::blocks},
    {"_weight.blocks", "_weight.scales", "_bias", "", "", Storage::blocks},
});

constexpr Suffixes kGgml{".weight", "", ".bias", ".scale", ".input_scale", Storage::ggml};

std::string module_name(const LayerTensors& tensors, std::string_view pattern, int expert) {
  return tensors.block_prefix() + fmt::format(fmt::runtime(pattern), expert);
}

std::string operator+(const std::string& module, std::string_view suffix) {
  return std::string(module).append(suffix);
}

const Modules& find_modules(const LayerTensors& tensors) {
  for (const Modules& modules : kModules) {
    if (tensors.store().has_under(module_name(tensors, modules.up, 0))) return modules;
  }
  tensors.store().refuse_missing(
      fmt::format("up projection for expert 0 under {:?}", tensors.block_prefix()));
}

/// The row that names most of the module's tensors. If some are missing, it shows which.
const Suffixes& find_suffixes(const TensorStore& store, const std::string& module) {
  if (module.starts_with("blk.")) return kGgml;
  const auto has = [&](std::string_view suffix) {
    return !suffix.empty() && store.has(module + suffix);
  };
  return *std::ranges::max_element(kSuffixes, {}, [&](const Suffixes& row) {
    return std::array{store.has(module + row.codes), has(row.scales), has(row.global_scale),
                      has(row.input_scale)};
  });
}

/// A module's format, or else the tensor that shows that it is not FP4.
std::variant<Format, FoundTensor> module_format(const TensorStore& store, const std::string& module,
                                                const Suffixes& suffixes) {
  const FoundTensor codes = store.get(module + suffixes.codes);
  if (suffixes.storage == Storage::ggml) {
    if (codes.tensor.type == "MXFP4") return Format::mxfp4;
    if (codes.tensor.type == "NVFP4") return Format::nvfp4;
    return codes;
  }
  if (codes.tensor.type != "U8" && codes.tensor.type != "I8") return codes;
  const FoundTensor scales = store.get(module + suffixes.scales);
  if (scales.tensor.type == "U8" || scales.tensor.type == "F8_E8M0") return Format::mxfp4;
  if (scales.tensor.type == "F8_E4M3") return Format::nvfp4;
  return scales;
}

Format require_format(const TensorStore& store, const std::string& module,
                      const Suffixes& suffixes) {
  const auto format = module_format(store, module, suffixes);
  if (const auto* other = std::get_if<FoundTensor>(&format)) {
    other->refuse(kNeedsFp4);
  }
  return std::get<Format>(format);
}

Fp4Matrix slice_rows(Fp4Matrix matrix, int64_t first, int64_t count, int64_t step) {
  matrix.codes = matrix.codes.slice_rows(first, count, step);
  matrix.scales = matrix.scales.slice_rows(first, count, step);
  if (matrix.bias.present()) matrix.bias = matrix.bias.slice_columns(first, count, step);
  return matrix;
}

/// ModelOpt's W4A8 NVFP4 has a scale for every 32 weights, and activation scales meant for FP8.
bool has_wide_blocks(const Fp4Matrix& nvfp4) {
  return nvfp4.scales.present() && nvfp4.codes.columns == nvfp4.scales.columns * 16;
}

/// Gives both halves of each wide block its scale, which is exact.
ExpertWeights split_wide_blocks(ExpertWeights weights) {
  for (Fp4Matrix* matrix : {&weights.gate, &weights.up, &weights.down}) {
    if (!has_wide_blocks(*matrix)) continue;
    const Matrix wide = matrix->scales;
    uint8_t* scales = add_buffer<uint8_t>(weights.owner, 2 * wide.rows * wide.columns);
    matrix->scales = Matrix::dense(scales, DType::u8, wide.rows, 2 * wide.columns);
    for (int64_t row = 0; row < wide.rows; ++row) {
      for (int64_t column = 0; column < wide.columns; ++column, scales += 2) {
        scales[0] = scales[1] = read_element<uint8_t>(wide, row, column);
      }
    }
  }
  return weights;
}

class ExpertReader {
 public:
  ExpertReader(LayerTensors& tensors, const Architecture& model)
      : tensors_(tensors),
        model_(model),

        modules_(find_modules(tensors)),
        first_module_(module_name(tensors, modules_.up, 0)),
        suffixes_(find_suffixes(tensors.store(), first_module_)),
        spec_(model.spec) {
    spec_.format = require_format(tensors.store(), first_module_, suffixes_);
    validate(spec_, tensors.store().origin());
  }

  [[nodiscard]] const LayerSpec& spec() const { return spec_; }
  [[nodiscard]] bool is_ggml() const { return suffixes_.storage == Storage::ggml; }

  ExpertWeights expert(int id) {
    const int64_t width = spec_.intermediate;
    const bool fused = modules_.gate.empty() && spec_.activation.gated();
    ExpertWeights weights{.up = matrix(modules_.up, id, fused ? 2 * width : width, spec_.hidden),
                          .down = matrix(modules_.down, id, spec_.hidden, width)};
    if (fused) {
      const bool alternate = model_.interleaved && !is_ggml();
      weights.gate = slice_rows(weights.up, 0, width, alternate ? 2 : 1);
      weights.up = slice_rows(weights.up, alternate ? 1 : width, width, alternate ? 2 : 1);
    } else if (spec_.activation.gated()) {
      weights.gate = matrix(modules_.gate, id, width, spec_.hidden);
    }
    return weights;
  }

  void refuse_unread() const {
    for (const std::string_view pattern : {modules_.gate, modules_.up, modules_.down}) {
      if (pattern.empty()) continue;
      const size_t dot = pattern.find('.');
      tensors_.refuse_unread(tensors_.block_prefix() +
                             pattern.substr(0, dot == std::string_view::npos ? dot : dot + 1));
    }
  }

 private:
  Fp4Matrix matrix(std::string_view pattern, int expert, int64_t rows, int64_t columns) {
    const std::string module = module_name(tensors_, pattern, expert);
    const Format format = require_format(tensors_.store(), module, suffixes_);
    const FoundTensor codes = tensors_.take(module + suffixes_.codes);
    if (format != spec_.format) {
      codes.refuse(fmt::format("is {} where {:?} is {}, and a layer must have one format",
                               to_string(format), first_module_, to_string(spec_.format)));
    }
    Fp4Matrix result;
    if (is_ggml()) {
      result.codes = rows_of(view(codes, shape({rows, columns})), expert);
    } else {
      result.codes = bytes(codes, expert, rows, columns / 2, suffixes_.storage == Storage::blocks);
      const FoundTensor scales = tensors_.take(module + suffixes_.scales);
      const bool wide = columns % 32 == 0 && scales.tensor.shape == shape({rows, columns / 32});
      result.scales =
          bytes(scales, expert, rows, columns / (wide ? 32 : block_size(format)), false);
    }
    if (spec_.has_bias) {
      result.bias =
          rows_of(view_floats(tensors_.take(module + suffixes_.bias), shape({rows})), expert);
    }
    read_global_scales(module, expert, result);
    return result;
  }

  void read_global_scales(const std::string& module, int expert, Fp4Matrix& matrix) {
    const bool nvfp4 = spec_.format == Format::nvfp4;
    const std::string name = module + suffixes_.global_scale;
    // llama.cpp leaves out a scale of 1, and may give one to MXFP4.
    if (is_ggml() ? tensors_.store().has(name) : nvfp4) {
      if (suffixes_.global_scale.empty()) {
        tensors_.store().refuse_missing(fmt::format("global scale for {:?}", module));
      }
      const FoundTensor found = tensors_.take(name);
      const float stored = scalar(found, expert);
      matrix.global_scale = suffixes_.reciprocal ? 1 / stored : stored;
      if (!std::isfinite(stored) || !std::isfinite(matrix.global_scale)) {
        found.refuse(fmt::format("holds {}, which gives no finite scale", stored));
      }
    }
    if (suffixes_.input_scale.empty()) return;
    const auto input = tensors_.take_if_present(module + suffixes_.input_scale);
    if (!input || !nvfp4 || has_wide_blocks(matrix)) return;
    const float scale = suffixes_.reciprocal ? 1 / scalar(*input, expert) : scalar(*input, expert);
    // An expert that calibration never reached has no usable scale.
    if (std::isnormal(scale) && scale > 0) matrix.input_scale = scale;
  }

  [[nodiscard]] std::vector<int64_t> shape(std::vector<int64_t> of_one) const {
    if (modules_.stacked()) of_one.insert(of_one.begin(), spec_.experts);
    return of_one;
  }

  [[nodiscard]] Matrix rows_of(const Matrix& all, int expert) const {
    const int64_t rows = all.rows / spec_.experts;
    return modules_.stacked() ? all.slice_rows(expert * rows, rows) : all;
  }

  [[nodiscard]] Matrix bytes(const FoundTensor& found, int expert, int64_t rows, int64_t columns,
                             bool in_blocks) const {
    if (in_blocks) {
      const Matrix blocks = rows_of(view(found, shape({rows, columns / 16, 16})), expert);
      return Matrix::dense(blocks.data, blocks.dtype, rows, columns);
    }
    if (suffixes_.storage == Storage::transposed) {
      return rows_of(view(found, shape({columns, rows})), expert).transposed();
    }
    return rows_of(view(found, shape({rows, columns})), expert);
  }

  /// Stacked experts share one value, or have one each.
  [[nodiscard]] float scalar(const FoundTensor& found, int expert) const {
    const Matrix values = view_floats(found, found.tensor.shape);
    const int64_t count = values.rows * values.columns;
    if (count != 1 && !(modules_.stacked() && count == spec_.experts)) {
      found.refuse("must hold one value for a matrix");
    }
    return load_float(Matrix::dense(values.data, values.dtype, 1, count), 0,
                      count == 1 ? 0 : expert);
  }

  LayerTensors& tensors_;
  const Architecture& model_;

  const Modules& modules_;
  std::string first_module_;
  const Suffixes& suffixes_;
  LayerSpec spec_;
};

}  // namespace

std::optional<Format> stored_format(const LayerTensors& tensors) {
  const Modules& modules = find_modules(tensors);
  std::optional<Format> common;
  for (const std::string_view pattern : {modules.up, modules.down}) {
    const std::string module = module_name(tensors, pattern, 0);
    const auto found =
        module_format(tensors.store(), module, find_suffixes(tensors.store(), module));
    const auto* format = std::get_if<Format>(&found);
    if (format == nullptr || common.value_or(*format) != *format) return std::nullopt;
    common = *format;
  }
  return common;
}

LayerWeights read_experts(LayerTensors& tensors, const Architecture& model,
                          const std::shared_ptr<const void>& owner) {
  ExpertReader reader(tensors, model);
  auto experts = std::make_shared<std::vector<ExpertWeights>>();
  for (int id = 0; id < reader.spec().experts; ++id) {
    experts->emplace_back(reader.expert(id)).owner = owner;
  }
  reader.refuse_unread();
  const auto source = [experts, ggml = reader.is_ggml(), format = reader.spec().format](int id) {
    require(id >= 0 && id < std::ssize(*experts), "there is no expert {}: the layer has {}", id,
            experts->size());
    const ExpertWeights& stored = (*experts)[id];
    if (ggml) return unpack_ggml(format, stored);
    return format == Format::nvfp4 ? split_wide_blocks(stored) : stored;
  };
  return {reader.spec(), source};
}

void validate(const LayerSpec& spec, const std::filesystem::path& file) {
  try {
    validate(spec);
  } catch (const Error& error) {
    refuse(file, "{}", error.what());
  }
}

}  // namespace moe4
