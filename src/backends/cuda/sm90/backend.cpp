#include <fmt/format.h>

#include "backends/cuda/cost_model.hpp"
#include "backends/cuda/cuda_backend.hpp"
#include "backends/cuda/sm90/tiles.hpp"
#include "backends/cuda/with_constant.hpp"

namespace moe4::cuda::sm90 {
namespace {

constexpr int kShapes = kTileShapes.size();
constexpr std::string_view kTargets = MOE4_SM90_TARGETS;

class Sm90Backend final : public CudaBackend {
 public:
  [[nodiscard]] std::string_view name() const override { return "sm90"; }

  [[nodiscard]] std::optional<std::string> refusal(const Problem& problem) const override {
    if (auto reason = device_refusal(problem.device, kTargets, kSharedMemory)) return reason;
    if (problem.activations == Precision::fp4) return "has no fp4 activations";
    return std::nullopt;
  }

 private:
  [[nodiscard]] bool has_clusters() const override { return true; }

  [[nodiscard]] std::vector<Tactic> tile_tactics(const Problem& problem) const override {
    const CodeOrder order = PackedLayout(problem).order;
    std::vector<Tactic> tactics;
    for (int i = 0; i < kShapes; ++i) {
      const TileShape& shape = kTileShapes[i];
      if (shape.order != order) continue;
      tactics.push_back({.name = fmt::format("{}-{}x{}", shape.fp8 ? "fp8" : "tile",
                                             shape.slabs * kSlabRows, shape.tokens),
                         .id = i,
                         .batch_invariant = shape.fp8 == (problem.activations == Precision::fp8)});
    }
    return tactics;
  }

  [[nodiscard]] double estimate_tiles(const Problem& problem, int index,
                                      int64_t tokens) const override {
    const TileShape& shape = kTileShapes[index];
    const double launch_seconds = shape.fp8 ? 18e-6 : 11e-6;  // FP8 has two more launches.
    return estimate_tiled(problem, {shape.slabs, shape.tokens, shape.cycles, launch_seconds},
                          tokens);
  }

  void run_tiles(const Problem& problem, int index, const Job& job) const override {
    const TileShape& shape = kTileShapes[index];
    const TiledCall call(problem, job, shape.fp8);
    // Over two rounds of up items pass before a tile's down items come, so they seldom wait.
    const int lag =
        1 + ceil_div(5 * problem.device.multiprocessors * shape.slabs, 2 * call.layout.up.slabs);
    prepare_tiles(problem, job, call, shape.tokens);
    with_constant<0, kShapes - 1>(index, [&]([[maybe_unused]] auto constant) {
      // A build without Hopper's target has no such kernels, and has refused the problem.
      if constexpr (!kTargets.empty()) {
        const auto launch = [&](Products products) {
          launch_tiles<constant>({call, products, lag}, problem.device, job.stream);
        };
        if (!shape.fp8) return launch(Products::both);
        launch(Products::up);
        quantize_intermediate(call,
                              most_tiles(job.slots.size(), problem.local_experts, shape.tokens),
                              shape.tokens, problem.device, job.stream);
        launch(Products::down);
      }
    });
    combine_tiles(problem, job, call);
  }
};

}  // namespace
}  // namespace moe4::cuda::sm90

const moe4::Backend& moe4::cuda::sm90_backend() {
  static const sm90::Sm90Backend backend;
  return backend;
}
