#pragma once

#include <ggml-cpp.h>

#include <span>
#include <vector>

#include "moe4/weights.hpp"

/// A SwiGLU layer's experts in ggml's own buffers, repacked where ggml can, as llama.cpp loads
/// them. Global scales are left out, which only spares ggml work.
class GgmlLayer {
 public:
  explicit GgmlLayer(const moe4::LayerWeights& weights);

  /// Builds the graph for these tokens and routing weights.
  void prepare(std::span<const float> x, std::span<const float> weights, int threads);
  void run(std::span<const int32_t> ids);
  [[nodiscard]] std::span<const float> output() const;

 private:
  struct Projection {
    ggml_tensor* matrix;
    ggml_tensor* bias;
  };

  Projection load(const moe4::LayerWeights& weights, moe4::Fp4Matrix moe4::ExpertWeights::* role);
  void place(ggml_context* context, ggml_tensor* matrix);

  moe4::LayerSpec spec_;
  ggml_backend_ptr backend_;
  std::vector<ggml_context_ptr> contexts_;
  std::vector<ggml_backend_buffer_ptr> buffers_;
  Projection gate_;
  Projection up_;
  Projection down_;

  ggml_gallocr_ptr allocator_;
  ggml_cgraph* graph_ = nullptr;
  ggml_tensor* ids_ = nullptr;
  ggml_tensor* out_ = nullptr;
};
