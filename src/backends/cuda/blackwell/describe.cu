#include "backends/cuda/blackwell/groups.cuh"
#include "backends/cuda/blackwell/steps.hpp"
#include "backends/cuda/blackwell/with_format.hpp"
#include "backends/cuda/launch.cuh"

namespace moe4::cuda::blackwell {
namespace {

constexpr int kThreads = 128;

template <Format kFormat>
struct DescribeParameters {
  Call call;
  GroupArrays<kFormat, UpSum> up;
  GroupArrays<kFormat, DownSum> down;
};

template <Format kFormat, class Sum>
__device__ void describe(const GroupArrays<kFormat, Sum>& arrays, int group, const TokenTile& tile,
                         int first_scale_row, const ProductScratch& scratch,
                         const WeightLayout& weights, const std::byte* expert) {
  using Arrays = GroupArrays<kFormat, Sum>;
  const RowLayout& row = weights.row;
  const GroupShape shape{tile.tokens, weights.rows, row.padded_columns};
  const auto set = [&](const typename Arrays::Operand& operand, const void* codes,
                       const void* scales, const typename Arrays::ScaleLayout& scale_layout) {
    operand.codes[group] = static_cast<const Code*>(codes);
    operand.strides[group] = {row.padded_columns, {}, {}};
    operand.scales[group] = static_cast<const typename Arrays::Scale*>(scales);
    operand.scale_layouts[group] = scale_layout;
  };
  arrays.shapes[group] = shape;
  set(arrays.activations, scratch.codes + row.code_offset(tile.first_row),
      scratch.scales + row.scale_offset(first_scale_row, 0),
      Arrays::ScaleConfig::tile_atom_to_shape_SFA(shape));
  set(arrays.weights, expert + weights.codes, expert + weights.scales,
      Arrays::ScaleConfig::tile_atom_to_shape_SFB(shape));
  arrays.sums[group] =
      reinterpret_cast<Sum*>(scratch.sums) + int64_t{tile.first_row} * weights.rows;
  arrays.sum_strides[group] = {weights.rows, {}, {}};
}

/// A thread describes one group. Those past the last tile get no tokens.
template <Format kFormat>
__global__ __launch_bounds__(kThreads) void describe_kernel(
    const __grid_constant__ DescribeParameters<kFormat> p) {
  const Call& call = p.call;
  const CallScratch& scratch = call.scratch;
  wait_for_predecessor();
  release_successor();
  const int group = blockIdx.x * kThreads + threadIdx.x;
  if (group >= scratch.groups) return;
  const bool used = group < scratch.sort.counters->tile_count;
  const TokenTile tile = used ? scratch.sort.tiles[group] : TokenTile{};
  // A spare atom for each group keeps their scales apart, with no sum over the earlier ones.
  const int first_scale_row = (tile.first_row / kAtomRows + group) * kAtomRows;
  if (used) scratch.first_scale_rows[tile.first_row / kTokenGroup] = first_scale_row;
  const std::byte* expert = call.expert(tile.expert);
  describe(p.up, group, tile, first_scale_row, scratch.up, call.layout.up, expert);
  describe(p.down, group, tile, first_scale_row, scratch.down, call.layout.down, expert);
}

}  // namespace

void describe_groups(const Problem& problem, const Job& job, const Call& call) {
  with_format(problem.spec.format, [&](auto format) {
    launch<describe_kernel<format>>(
        {dim3(ceil_div(call.scratch.groups, kThreads)), kThreads},
        DescribeParameters<format>{call, GroupArrays<format, UpSum>(call.scratch.up.groups),
                                   GroupArrays<format, DownSum>(call.scratch.down.groups)},
        problem.device, job.stream);
  });
}

}  // namespace moe4::cuda::blackwell
