#include "ggml_layer.hpp"

#include <ggml-cpu.h>

#include "format/elements.hpp"

namespace {

using namespace moe4;

ggml_context* new_context(std::vector<ggml_context_ptr>& owner) {
  return owner.emplace_back(ggml_init({.mem_size = 1 << 20, .no_alloc = true})).get();
}

/// ggml's blocks hold their scales and then their codes, with a block's second half in the high
/// nibbles. Four NVFP4 blocks make one of ggml's.
void append_blocks(Format format, const Fp4Matrix& matrix, std::vector<uint8_t>& bytes) {
  const int size = block_size(format);
  const int together = format == Format::nvfp4 ? 4 : 1;
  for (int64_t row = 0; row < matrix.scales.rows; ++row) {
    for (int64_t first = 0; first < matrix.scales.columns; first += together) {
      for (int i = 0; i < together; ++i) {
        bytes.push_back(read_element<uint8_t>(matrix.scales, row, first + i));
      }
      for (int64_t start = first * size; start < (first + together) * size; start += size) {
        for (int64_t i = start; i < start + size / 2; ++i) {
          bytes.push_back(load_code(matrix, row, i) | load_code(matrix, row, i + size / 2) << 4);
        }
      }
    }
  }
}

}  // namespace

GgmlLayer::GgmlLayer(const LayerWeights& weights)
    : spec_(weights.spec),
      backend_(ggml_backend_cpu_init()),
      gate_(load(weights, &ExpertWeights::gate)),
      up_(load(weights, &ExpertWeights::up)),
      down_(load(weights, &ExpertWeights::down)) {}

/// Takes the first special buffer type in which the product is supported, or else plain memory.
void GgmlLayer::place(ggml_context* context, ggml_tensor* matrix) {
  ggml_backend_dev_t device = ggml_backend_get_device(backend_.get());
  const auto special_types =
      reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
          ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts"));
  ggml_context* trial = new_context(contexts_);
  const ggml_tensor* product = ggml_mul_mat_id(
      trial, matrix, ggml_new_tensor_3d(trial, GGML_TYPE_F32, matrix->ne[0], 1, 512),
      ggml_new_tensor_2d(trial, GGML_TYPE_I32, spec_.top_k, 512));
  ggml_backend_buffer_type_t* type = special_types(device);
  for (; *type != nullptr; ++type) {
    const ggml_backend_buffer_ptr empty(matrix->buffer = ggml_backend_buft_alloc_buffer(*type, 0));
    if (ggml_backend_dev_supports_op(device, product)) break;
  }
  matrix->buffer = nullptr;
  buffers_.emplace_back(ggml_backend_alloc_ctx_tensors_from_buft(
      context, *type != nullptr ? *type : ggml_backend_cpu_buffer_type()));
}

GgmlLayer::Projection GgmlLayer::load(const LayerWeights& weights,
                                      Fp4Matrix ExpertWeights::* role) {
  std::vector<uint8_t> blocks;
  std::vector<float> biases;
  for (int id = 0; id < spec_.experts; ++id) {
    const ExpertWeights expert = weights.expert(id);
    append_blocks(spec_.format, expert.*role, blocks);
    const Matrix& bias = (expert.*role).bias;
    for (int64_t i = 0; i < bias.columns; ++i) biases.push_back(load_float(bias, 0, i));
  }
  const Matrix shape = (weights.expert(0).*role).codes;
  ggml_context* context = new_context(contexts_);
  const ggml_type type = spec_.format == Format::mxfp4 ? GGML_TYPE_MXFP4 : GGML_TYPE_NVFP4;
  Projection result{
      ggml_new_tensor_3d(context, type, 2 * shape.columns, shape.rows, spec_.experts)};
  place(context, result.matrix);
  ggml_backend_tensor_set(result.matrix, blocks.data(), 0, blocks.size());
  if (!biases.empty()) {
    context = new_context(contexts_);
    result.bias = ggml_new_tensor_2d(context, GGML_TYPE_F32, shape.rows, spec_.experts);
    buffers_.emplace_back(ggml_backend_alloc_ctx_tensors(context, backend_.get()));
    ggml_backend_tensor_set(result.bias, biases.data(), 0, ggml_nbytes(result.bias));
  }
  return result;
}

void GgmlLayer::prepare(std::span<const float> x, std::span<const float> weights, int threads) {
  const int64_t tokens = std::ssize(x) / spec_.hidden;
  ggml_context* context = new_context(contexts_);
  ggml_tensor* input = ggml_new_tensor_3d(context, GGML_TYPE_F32, spec_.hidden, 1, tokens);
  ggml_tensor* shares = ggml_new_tensor_3d(context, GGML_TYPE_F32, 1, spec_.top_k, tokens);
  ids_ = ggml_new_tensor_2d(context, GGML_TYPE_I32, spec_.top_k, tokens);
  buffers_.emplace_back(ggml_backend_alloc_ctx_tensors(context, backend_.get()));
  ggml_backend_tensor_set(input, x.data(), 0, x.size_bytes());
  ggml_backend_tensor_set(shares, weights.data(), 0, weights.size_bytes());

  const auto project = [&](const Projection& projection, ggml_tensor* values) {
    values = ggml_mul_mat_id(context, projection.matrix, values, ids_);
    return spec_.has_bias ? ggml_add_id(context, values, projection.bias, ids_) : values;
  };
  const Activation& activation = spec_.activation;
  ggml_tensor* gate = project(gate_, input);
  ggml_tensor* up = project(up_, input);
  ggml_tensor* hidden =
      activation == Activation{}
          ? ggml_swiglu_split(context, gate, up)
          : ggml_swiglu_oai(context, gate, up, activation.alpha, activation.limit);
  ggml_tensor* slots = ggml_mul(context, project(down_, hidden), shares);
  for (int choice = 0; choice < spec_.top_k; ++choice) {
    ggml_tensor* slot =
        ggml_view_2d(context, slots, spec_.hidden, tokens, slots->nb[2], choice * slots->nb[1]);
    out_ = choice == 0 ? slot : ggml_add(context, out_, slot);
  }
  graph_ = ggml_new_graph(context);
  ggml_build_forward_expand(graph_, out_);
  allocator_.reset(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
  ggml_gallocr_alloc_graph(allocator_.get(), graph_);
  ggml_backend_cpu_set_n_threads(backend_.get(), threads);
}

void GgmlLayer::run(std::span<const int32_t> ids) {
  ggml_backend_tensor_set(ids_, ids.data(), 0, ids.size_bytes());
  ggml_backend_graph_compute(backend_.get(), graph_);
}

std::span<const float> GgmlLayer::output() const {
  return {ggml_get_data_f32(out_), static_cast<size_t>(ggml_nelements(out_))};
}
