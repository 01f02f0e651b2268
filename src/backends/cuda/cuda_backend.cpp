#include "backends/cuda/cuda_backend.hpp"

#include <fmt/format.h>

#include "backends/cuda/cost_model.hpp"
#include "backends/cuda/pack.hpp"
#include "backends/cuda/router.hpp"
#include "backends/cuda/runtime.hpp"
#include "backends/cuda/streaming/streaming.hpp"
#include "backends/cuda/tiling.hpp"
#include "backends/cuda/upload.hpp"
#include "device/targets.hpp"

namespace moe4::cuda {
namespace {

/// A streaming tactic's id is the complement of its team's index.
bool is_streaming(const Tactic& tactic) { return tactic.id < 0; }
SliceTeam team_of(const Tactic& tactic) { return kSliceTeams.at(~tactic.id); }

}  // namespace

std::optional<std::string> device_refusal(const DeviceInfo& device, std::string_view targets,
                                          size_t shared_bytes) {
  if (device.device.kind != DeviceKind::cuda) return "runs only on NVIDIA GPUs";
  if (auto reason = code_refusal(targets, device)) return reason;
  if (device.shared_memory >= shared_bytes) return std::nullopt;
  return fmt::format("needs {} KB of shared memory for a block, but the device has {} KB",
                     shared_bytes >> 10, device.shared_memory >> 10);
}

size_t CudaBackend::expert_bytes(const Problem& problem) const {
  return PackedLayout(problem).expert_bytes;
}

void CudaBackend::pack(const Problem& problem, const ExpertSource& source,
                       std::span<const int> rows, std::byte* packed, Stream stream) const {
  const size_t bytes = expert_bytes(problem);
  const auto pack_row = [&](const ExpertWeights& weights, int row, Stream channel) {
    pack_expert(problem, weights, packed + row * bytes, channel);
  };
  upload_experts(problem, source, rows, pack_row, stream);
}

std::vector<Tactic> CudaBackend::tactics(const Problem& problem) const {
  std::vector<Tactic> all = tile_tactics(problem);
  for (int i = 0; i < std::ssize(kSliceTeams); ++i) {
    const SliceTeam team = kSliceTeams.at(i);
    if (team.blocks > 1 && !has_clusters()) continue;
    all.push_back({.name = fmt::format("stream-{}x{}", team.blocks, team.warps),
                   .id = ~i,
                   .max_tokens = most_streaming_tokens(problem),
                   .batch_invariant = false});
  }
  return all;
}

double CudaBackend::estimate(const Problem& problem, const Tactic& tactic, int64_t tokens) const {
  return is_streaming(tactic) ? estimate_streaming(problem, team_of(tactic), tokens)
                              : estimate_tiles(problem, tactic.id, tokens);
}

size_t CudaBackend::scratch_bytes(const Problem& problem, int64_t tokens) const {
  return std::max(streaming_scratch_bytes(problem, tokens),
                  TiledScratch(problem, tokens, nullptr).bytes);
}

void CudaBackend::run(const Problem& problem, const Tactic& tactic, const Job& job) const {
  const DeviceScope scope(problem.device.device.index);
  if (is_streaming(tactic)) {
    run_streaming(problem, job, team_of(tactic));
  } else {
    run_tiles(problem, tactic.id, job);
  }
}

void CudaBackend::route(const Problem& problem, const RoutingJob& job) const {
  const DeviceScope scope(problem.device.device.index);
  run_router(problem, job);
}

}  // namespace moe4::cuda
