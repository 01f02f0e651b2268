#include "checkpoint/routers.hpp"

#include <cmath>

#include "checkpoint/owner.hpp"
#include "format/elements.hpp"

namespace moe4 {
namespace {

/// The router's module, with its final dot.
std::string find_router(const LayerTensors& tensors) {
  for (const std::string& parent : {tensors.block_prefix(), tensors.layer_prefix()}) {
    for (const char* name : {"gate.", "router.", "ffn_gate_inp."}) {
      if (tensors.store().has_under(parent + name)) return parent + name;
    }
  }
  tensors.store().refuse_missing(
      fmt::format("router, such as \"{}gate.weight\"", tensors.block_prefix()));
}

/// The first name that exists, or else the first.
std::string first_present(const LayerTensors& tensors, std::initializer_list<std::string> names) {
  for (const std::string& name : names) {
    if (tensors.store().has(name)) return name;
  }
  return *names.begin();
}

Matrix read_token_experts(const FoundTensor& found, int top_k) {
  if (found.tensor.type != "I32" && found.tensor.type != "I64") found.refuse("must be I32 or I64");
  return view(found, {found.tensor.shape.empty() ? 1 : found.tensor.shape.front(), top_k});
}

/// Gemma divides its stored scale by the root of the width.
void set_input_scale(const Matrix& stored, RouterWeights& router) {
  auto* scale = add_buffer<float>(router.owner, stored.columns);
  for (int64_t i = 0; i < stored.columns; ++i) {
    scale[i] = load_float(stored, 0, i) / std::sqrt(static_cast<float>(stored.columns));
  }
  router.input_scale = Matrix::dense(scale, DType::f32, 1, stored.columns);
}

}  // namespace

RouterWeights read_router(LayerTensors& tensors, const Architecture& model, LayerKind kind,
                          const std::shared_ptr<const void>& owner) {
  const std::string& block = tensors.block_prefix();
  const std::string module = find_router(tensors);
  const int experts = model.spec.experts;
  const auto take = [&](std::initializer_list<std::string> names) {
    return tensors.take(first_present(tensors, names));
  };
  const std::string selection_bias =
      first_present(tensors, {module + "e_score_correction_bias", block + "e_score_correction_bias",
                              module + "bias", block + "exp_probs_b.bias"});

  RouterWeights router{.weight = view_floats(take({module + "weight", module + "proj.weight"}),
                                             {experts, model.router_input}),
                       .owner = owner};
  if (kind == LayerKind::hash_moe) {
    router.token_experts = read_token_experts(
        take({module + "tid2eid", block + "ffn_gate_tid2eid.weight"}), model.spec.top_k);
    tensors.take_if_present(selection_bias);  // It has nothing to choose.
  } else if (model.router == RouterKind::selection_bias) {
    router.selection_bias = view_floats(take({selection_bias}), {experts});
  } else if (model.router == RouterKind::logit_bias) {
    router.logit_bias = view_floats(take({module + "bias"}), {experts});
  } else if (model.router == RouterKind::normalized) {
    set_input_scale(view_floats(take({module + "scale"}), {model.router_input}), router);
    // llama.cpp folds these into the down matrices' global scales.
    if (!block.starts_with("blk.")) {
      router.expert_scale = view_floats(take({module + "per_expert_scale"}), {experts});
    }
  }
  for (const std::string& prefix : {module, block + "e_score_", block + "exp_probs_b"}) {
    tensors.refuse_unread(prefix);
  }
  return router;
}

}  // namespace moe4
