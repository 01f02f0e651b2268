#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moe4/engine.hpp"
#include "moe4/router.hpp"
#include "moe4/tuning.hpp"

namespace moe4 {

struct Shard {
  int rank = 0;
  int size = 1;
};

struct LayerOptions {
  EngineOptions engine;
  Shard tp;  ///< Splits the intermediate size on block boundaries. Rank 0 keeps the down bias.
  Shard ep;  ///< Splits the experts into consecutive runs.
  /// Instead of `ep`: each global id's local index, or -1. The indices are 0, 1, ... in any order.
  std::vector<int32_t> expert_map;
  Allocator allocator = allocate;
  Stream stream = nullptr;  ///< Packing is ordered after this stream's work.
};

/// A router and packed experts, with the memory that they live in.
class Layer {
 public:
  Layer(const LayerWeights& weights, Device device, const LayerOptions& options = {});
  Layer(const LayerWeights& weights, const DeviceInfo& device, const LayerOptions& options = {});

  /// The whole layer's spec. engine().spec() is this rank's.
  [[nodiscard]] const LayerSpec& spec() const { return spec_; }
  [[nodiscard]] const Engine& engine() const { return engine_; }
  [[nodiscard]] const Router& router() const { return router_; }
  [[nodiscard]] Router& router() { return router_; }
  [[nodiscard]] const PackedExperts& experts() const { return experts_; }

  /// Enough for either form of forward, at up to this many tokens.
  [[nodiscard]] size_t scratch_bytes(int64_t tokens) const;

  /// The caller has routed.
  void forward(const Batch& batch, const CallContext& context = {}) const;

  /// The layer routes. If `routing` has neither input nor logits, the router reads x.
  void forward(const Matrix& x, const Matrix& out, RouterInput routing = {},
               const CallContext& context = {}) const;

  /// Replaces the experts with these global ids in place, so that captured graphs stay valid.
  /// `source` gives whole experts; ids of other ranks are skipped.
  void update(const ExpertSource& source, std::span<const int> ids, Stream stream = nullptr);

  /// Also replaces the router, if `weights` has one. Bad weights change nothing.
  void update(const LayerWeights& weights, std::span<const int> ids, Stream stream = nullptr);

  /// Optional: measures which tactic is fastest at each batch size.
  TuneReport tune(const TuneOptions& options = {}) const {  // NOLINT(modernize-use-nodiscard)
    return moe4::tune(engine_, experts_.weights, options);
  }

 private:
  LayerSpec spec_;
  Shard tp_;
  std::vector<int32_t> local_index_;
  Engine engine_;
  Router router_;
  Memory weights_;
  Memory expert_map_;
  PackedExperts experts_;
};

}  // namespace moe4
