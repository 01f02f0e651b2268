#include "backends/cuda/blackwell/layout.hpp"

#include <utility>

#include "layer/arena.hpp"

namespace moe4::cuda::blackwell {

WeightLayout::WeightLayout(const LayerSpec& spec, int gate_rows, int other_rows, int columns,
                           int64_t start)
    : row(spec.format, columns),
      rows(gate_rows + other_rows),
      gate_rows(gate_rows),
      has_bias(spec.has_bias),
      end(start) {
  const auto take = [&](int64_t bytes) {
    constexpr int kCacheLine = 128;
    static_assert(kCacheLine % kAlignment == 0);
    return std::exchange(end, round_up(end + bytes, kCacheLine));
  };
  global_scales = take(sizeof(GlobalScales));
  biases = take(has_bias ? rows * int64_t{sizeof(float)} : 0);
  codes = take(row.code_offset(rows));
  scales = take(row.scale_offset(round_up(rows, kAtomRows), 0));
}

ExpertLayout::ExpertLayout(const LayerSpec& spec)
    : up(spec, spec.activation.gated() ? spec.intermediate : 0, spec.intermediate, spec.hidden, 0),
      down(spec, 0, spec.hidden, spec.intermediate, up.end) {}

CallScratch::CallScratch(const Problem& problem, int64_t tokens, std::byte* buffer) {
  Arena arena(buffer);
  const int64_t slots = tokens * problem.spec.top_k;
  const int64_t rows = most_rows(slots, problem.local_experts);
  groups = most_tiles(slots, problem.local_experts, kMaxGroupRows);
  sort = {slots, problem.local_experts, groups, arena};
  const int64_t scale_rows = (ceil_div(rows, kAtomRows) + groups) * kAtomRows;
  first_scale_rows = arena.take<int>(ceil_div(rows, kTokenGroup));
  const auto take_product = [&](const WeightLayout& weights, DType sums) {
    return ProductScratch{.groups = {arena.take<std::byte>(Groups::bytes(groups)), groups},
                          .slot_rows = arena.take<SlotRow>(slots),
                          .codes = arena.take<uint8_t>(weights.row.code_offset(rows)),
                          .scales = arena.take<uint8_t>(weights.row.scale_offset(scale_rows, 0)),
                          .sums = arena.take<std::byte>(rows * weights.rows * size_of(sums))};
  };
  const ExpertLayout layout(problem.spec);
  up = take_product(layout.up, DType::f32);
  down = take_product(layout.down, DType::bf16);
  workspace = arena.take<std::byte>(0);
  bytes = arena.bytes();
}

}  // namespace moe4::cuda::blackwell
