#pragma once

#include <memory>

#include "moe4/engine.hpp"

namespace moe4 {

/// What a router reads: `input` or `logits`, and `token_ids` too if the layer is hash-routed.
struct RouterInput {
  Matrix input;      ///< [tokens, router input], of a type that Batch::x may have.
  Matrix logits;     ///< Floating-point [tokens, experts], the router's bias included.
  Matrix token_ids;  ///< Integer [tokens, 1].
};

/// Chooses each token's experts and their weights, with FP32 logits and ties to the lower id.
class Router {
 public:
  Router(const Engine& engine, const RouterWeights& weights, const Allocator& allocator = allocate,
         Stream stream = nullptr);

  /// The width of RouterInput::input; 0 if the router has no matrix.
  [[nodiscard]] int input_width() const;
  [[nodiscard]] bool hash_routed() const;
  [[nodiscard]] size_t scratch_bytes(int64_t tokens) const;

  /// Writes contiguous i32 `ids` and f32 `weights`, both [tokens, top_k], best expert first.
  void route(const RouterInput& input, const Matrix& ids, const Matrix& weights,
             const CallContext& context = {}) const;

  /// Replaces the weights in place by others of the same shapes and types.
  void update(const RouterWeights& weights, Stream stream = nullptr);

  /// Throws if update would, and changes nothing.
  void validate_update(const RouterWeights& weights, Stream stream = nullptr) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace moe4
