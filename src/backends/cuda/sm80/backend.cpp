#include <fmt/format.h>

#include <algorithm>

#include "backends/cuda/cost_model.hpp"
#include "backends/cuda/cuda_backend.hpp"
#include "backends/cuda/sm80/tiles.hpp"
#include "backends/cuda/with_constant.hpp"

namespace moe4::cuda::sm80 {
namespace {

constexpr int kShapes = kTileShapes.size();

/// What SM 8.6, 8.9 and 12.x have, and so what every kernel here is sized for.
constexpr size_t kSharedMemory = 99 << 10;
static_assert(std::ranges::all_of(kTileShapes, [](const TileShape& shape) {
  return shape.shared_bytes() <= kSharedMemory;
}));

class Sm80Backend final : public CudaBackend {
 public:
  [[nodiscard]] std::string_view name() const override { return "sm80"; }

  [[nodiscard]] std::optional<std::string> refusal(const Problem& problem) const override {
    if (auto reason = device_refusal(problem.device, MOE4_SM80_TARGETS, kSharedMemory))
      return reason;
    if (problem.activations == Precision::bf16) return std::nullopt;
    return fmt::format("has no {} activations", to_string(problem.activations));
  }

 private:
  [[nodiscard]] bool has_clusters() const override { return false; }

  [[nodiscard]] std::vector<Tactic> tile_tactics(const Problem& /*problem*/) const override {
    std::vector<Tactic> tactics;
    for (int i = 0; i < kShapes; ++i) {
      const TileShape& shape = kTileShapes[i];
      tactics.push_back({fmt::format("tile-{}x{}", shape.slabs() * kSlabRows, shape.tokens), i});
    }
    return tactics;
  }

  [[nodiscard]] double estimate_tiles(const Problem& problem, int index,
                                      int64_t tokens) const override {
    const TileShape& shape = kTileShapes[index];
    constexpr double kLaunchSeconds = 20e-6;
    return estimate_tiled(problem, {shape.slabs(), shape.tokens, shape.cycles, kLaunchSeconds},
                          tokens);
  }

  void run_tiles(const Problem& problem, int index, const Job& job) const override {
    const int tile_tokens = kTileShapes[index].tokens;
    const TiledCall call(problem, job, /*fp8=*/false);
    const int tiles = most_tiles(job.slots.size(), problem.local_experts, tile_tokens);
    prepare_tiles(problem, job, call, tile_tokens);
    with_constant<0, kShapes - 1>(index, [&](auto shape) {
      launch_tiles<shape>({call, tiles, /*down=*/false}, problem.device, job.stream);
      launch_tiles<shape>({call, tiles, /*down=*/true}, problem.device, job.stream);
    });
    combine_tiles(problem, job, call);
  }
};

}  // namespace
}  // namespace moe4::cuda::sm80

const moe4::Backend& moe4::cuda::sm80_backend() {
  static const sm80::Sm80Backend backend;
  return backend;
}
