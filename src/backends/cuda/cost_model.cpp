#include "backends/cuda/cost_model.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cuda/tiling.hpp"

namespace moe4::cuda {
namespace {

/// The share of the nominal bandwidth that reading can reach.
constexpr double kReachableBandwidth = 0.93;

/// Calls visit(tokens, experts) to say how many local experts are expected to get that many tokens.
template <class Visit>
void for_each_load(const Problem& problem, int64_t tokens, Visit visit) {
  const double chance = static_cast<double>(problem.spec.top_k) / problem.spec.experts;
  const double mean = static_cast<double>(tokens) * chance;
  const double idle = std::pow(1 - chance, tokens);
  const double busy_mean = mean / (1 - idle);
  const double deviation = std::sqrt(mean * (1 - chance) * (1 - idle));
  // The middles of a normal distribution's sixths.
  constexpr std::array kScores{-1.38, -0.67, -0.21, 0.21, 0.67, 1.38};
  for (const double score : kScores) {
    const auto load = std::clamp<int64_t>(std::llround(busy_mean + score * deviation), 1, tokens);
    visit(static_cast<int>(load), problem.local_experts * (1 - idle) / kScores.size());
  }
}

double seconds_to_read(const Problem& problem, double bytes) {
  return bytes / (problem.device.bytes_per_second * kReachableBandwidth);
}

/// Two costs that overlap, though not perfectly where they are close.
double overlapped(double a, double b) { return std::pow(std::pow(a, 8) + std::pow(b, 8), 1.0 / 8); }

}  // namespace

double estimate_streaming(const Problem& problem, SliceTeam team, int64_t tokens) {
  const PackedLayout layout(problem);
  const int group_size = streaming_group_size(problem, tokens);
  double experts = 0;
  double slices = 0;
  double slots = 0;
  for_each_load(problem, tokens, [&](int load, double count) {
    experts += count;
    slots += count * load;
    slices += count * ceil_div(load, group_size) * layout.down.chunks;
  });
  // More warps finish a lone block sooner, but share the bandwidth less evenly.
  const bool many_warps = team.blocks * team.warps > 8;
  const double partial_bytes = slots * layout.down.chunks * layout.padded_hidden() * 2;
  const double bytes = experts * static_cast<double>(layout.expert_bytes) + 2 * partial_bytes;
  const double memory = seconds_to_read(problem, bytes) * (many_warps ? 1.26 : 1.14);
  const double rounds = std::ceil(slices * team.blocks / problem.device.multiprocessors);
  const int tiles = layout.up.slabs / layout.down.chunks * layout.up.chunks + layout.down.slabs;
  const double cycles = rounds * tiles / team.blocks * (many_warps || rounds > 1 ? 110 : 125);
  return 5e-6 + std::max(memory, cycles / problem.device.cycles_per_second);
}

double estimate_tiled(const Problem& problem, const TileCosts& costs, int64_t tokens) {
  constexpr double kChunksToFinish = 1.5;  // An item's start and epilogue.
  const PackedLayout layout(problem);
  double experts = 0;
  double chunk_seconds = 0;  // One chunk of one item of every tile.
  double longest_chunk = 0;
  for_each_load(problem, tokens, [&](int load, double count) {
    const int tiles = ceil_div(load, costs.tokens);
    const double width = static_cast<double>(round_up(load, kTokenGroup)) / tiles;
    longest_chunk = std::hypot(costs.cycles.least, costs.cycles.per_ten_tokens * width / 10) /
                    problem.device.cycles_per_second;
    experts += count;
    chunk_seconds += count * tiles * longest_chunk;
  });
  double seconds = costs.launch_seconds;
  for (const MatrixLayout& matrix : {layout.up, layout.down}) {
    const double chunks = matrix.chunks + kChunksToFinish;
    const double compute = chunk_seconds * chunks * ceil_div(matrix.slabs, costs.slabs) /
                           problem.device.multiprocessors;
    const double memory =
        seconds_to_read(problem, experts * matrix.slabs * matrix.chunks * layout.tile_bytes);
    seconds += std::max(overlapped(compute, memory), chunks * longest_chunk);
  }
  return seconds;
}

}  // namespace moe4::cuda
