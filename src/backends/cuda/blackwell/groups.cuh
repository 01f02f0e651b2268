// A grouped product's arguments, in CUTLASS's types.
#pragma once

#include <cutlass/numeric_types.h>

#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "backends/cuda/blackwell/gemm.hpp"
#include "layer/arena.hpp"

namespace moe4::cuda::blackwell {

using Code = cutlass::float_e2m1_t;
using UpSum = float;
using DownSum = cutlass::bfloat16_t;
using GroupShape = cute::Shape<int, int, int>;  ///< Tokens, outputs, inputs.
using RowMajorStride = cute::Stride<int64_t, cute::_1, cute::_0>;

/// Each array has an entry for each group.
template <Format kFormat, class Sum>
struct GroupArrays {
  using Scale =
      std::conditional_t<kFormat == Format::mxfp4, cutlass::float_ue8m0_t, cutlass::float_ue4m3_t>;
  using ScaleConfig = cutlass::detail::Sm1xxBlockScaledConfig<block_size(kFormat)>;
  using ScaleLayout = typename ScaleConfig::LayoutSF;

  struct Operand {
    const Code** codes;
    RowMajorStride* strides;
    const Scale** scales;
    ScaleLayout* scale_layouts;
  };

  GroupShape* shapes;
  Operand activations;
  Operand weights;
  Sum** sums;
  RowMajorStride* sum_strides;

  explicit GroupArrays(const Groups& groups) {
    static_assert(sizeof(GroupShape) + 5 * sizeof(void*) + 3 * sizeof(RowMajorStride) +
                      2 * sizeof(ScaleLayout) <=
                  Groups::kBytesEach);
    Arena arena(groups.arrays, Groups::kArrayAlignment);
    const size_t count = Groups::capacity(groups.count);
    shapes = arena.take<GroupShape>(count);
    for (Operand* operand : {&activations, &weights}) {
      *operand = {arena.take<const Code*>(count), arena.take<RowMajorStride>(count),
                  arena.take<const Scale*>(count), arena.take<ScaleLayout>(count)};
    }
    sums = arena.take<Sum*>(count);
    sum_strides = arena.take<RowMajorStride>(count);
  }
};

}  // namespace moe4::cuda::blackwell
