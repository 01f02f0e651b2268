#include "layer/sharding.hpp"

#include <algorithm>
#include <numeric>

#include "fail.hpp"

namespace moe4 {
namespace {

struct Share {
  int first;
  int count;
};

/// Splits `total` units as evenly as can be, the earlier ranks taking the remainder.
Share share_of(std::string_view name, Shard shard, int total, std::string_view units) {
  require(shard.rank >= 0 && shard.rank < shard.size && shard.size <= total,
          "{} is ({}, {}), but needs 0 <= rank < size <= {}, the number of {}", name, shard.rank,
          shard.size, total, units);
  const int each = total / shard.size;
  const int remainder = total % shard.size;
  return {shard.rank * each + std::min(shard.rank, remainder),
          each + (shard.rank < remainder ? 1 : 0)};
}

Share share_of_blocks(const LayerSpec& spec, Shard tp) {
  return share_of("tp", tp, spec.intermediate / block_size(spec.format),
                  "blocks in the intermediate size");
}

}  // namespace

LayerSpec shard_spec(const LayerSpec& spec, Shard tp) {
  LayerSpec local = spec;
  local.intermediate = share_of_blocks(spec, tp).count * block_size(spec.format);
  return local;
}

ExpertWeights shard_expert(const LayerSpec& spec, Shard tp, ExpertWeights weights) {
  const Share blocks = share_of_blocks(spec, tp);
  const int64_t first = int64_t{blocks.first} * block_size(spec.format);
  const int64_t count = int64_t{blocks.count} * block_size(spec.format);
  for (Fp4Matrix* matrix : {&weights.gate, &weights.up}) {
    matrix->codes = matrix->codes.slice_rows(first, count);
    matrix->scales = matrix->scales.slice_rows(first, count);
    matrix->bias = matrix->bias.slice_columns(first, count);
  }
  Fp4Matrix& down = weights.down;
  down.codes = down.codes.slice_columns(first / 2, count / 2);
  down.scales = down.scales.slice_columns(blocks.first, blocks.count);
  if (tp.rank != 0) down.bias = {};
  return weights;
}

std::vector<int32_t> local_indices(const LayerSpec& spec, const LayerOptions& options) {
  validate(spec);
  const std::vector<int32_t>& map = options.expert_map;
  if (map.empty()) {
    const Share experts = share_of("ep", options.ep, spec.experts, "experts");
    std::vector<int32_t> indices(spec.experts, -1);
    std::iota(indices.begin() + experts.first, indices.begin() + experts.first + experts.count, 0);
    return indices;
  }
  require(options.ep.size == 1, "both ep and expert_map are given, but one is enough");
  require(std::ssize(map) == spec.experts,
          "expert_map has {} entries, but the layer has {} experts", map.size(), spec.experts);
  std::vector<int32_t> used;
  std::ranges::copy_if(map, std::back_inserter(used), [](int32_t index) { return index >= 0; });
  std::ranges::sort(used);
  for (int i = 0; i < std::ssize(used); ++i) {
    require(used[i] == i, "expert_map must use each index from 0 to {} once, but {} {}",
            used.size() - 1, used[i] < i ? "repeats" : "lacks", std::min(used[i], i));
  }
  return map;
}

int count_local(const std::vector<int32_t>& local_index) {
  return static_cast<int>(std::ranges::count_if(local_index, [](int32_t i) { return i >= 0; }));
}

}  // namespace moe4
