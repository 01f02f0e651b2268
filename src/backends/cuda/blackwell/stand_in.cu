// What CUTLASS's grouped GEMM does, for GPUs that cannot run it. It finds and decodes every value
// through CUTLASS's types alone, so that it shares no assumption with the kernels that it tests.
#include "backends/cuda/blackwell/groups.cuh"
#include "backends/cuda/blackwell/with_format.hpp"
#include "backends/cuda/launch.cuh"

namespace moe4::cuda::blackwell {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerGroup = 32;

/// Stops the kernel where the copy engine would not take an address or a row's pitch in bytes.
__device__ void require_aligned(const void* address, int64_t pitch = 0) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0 || pitch % 16 != 0) __trap();
}

template <class Operand>
__device__ auto tensors_of(const Operand& operand, int group, int rows, int columns) {
  const auto layout = cute::make_layout(cute::make_shape(rows, columns, 1), operand.strides[group]);
  require_aligned(operand.codes[group], cute::stride<0>(layout) / 2);
  require_aligned(operand.scales[group]);
  const auto scales = cute::make_tensor(operand.scales[group], operand.scale_layouts[group]);
  if (cute::size<0>(scales) < rows || cute::size<1>(scales) < columns) __trap();
  return cute::make_tuple(
      cute::make_tensor(cute::subbyte_iterator<const Code>(operand.codes[group]), layout), scales);
}

template <Format kFormat, class Sum>
__global__ __launch_bounds__(kThreads) void stand_in_kernel(
    const __grid_constant__ GroupArrays<kFormat, Sum> arrays) {
  wait_for_predecessor();
  const int group = blockIdx.x;
  const auto [tokens, outputs, inputs] = arrays.shapes[group];
  if (tokens == 0) return;
  const auto [a, a_scales] = tensors_of(arrays.activations, group, tokens, inputs);
  const auto [b, b_scales] = tensors_of(arrays.weights, group, outputs, inputs);
  const auto sums = cute::make_tensor(arrays.sums[group], cute::make_shape(tokens, outputs, 1),
                                      arrays.sum_strides[group]);
  require_aligned(arrays.sums[group], cute::stride<0>(sums) * sizeof(Sum));

  for (int i = blockIdx.y * kThreads + threadIdx.x; i < tokens * outputs;
       i += kBlocksPerGroup * kThreads) {
    const int m = i / outputs;
    const int n = i % outputs;
    float sum = 0;
    for (int first = 0; first < inputs; first += block_size(kFormat)) {
      float block = 0;
      for (int k = first; k < first + block_size(kFormat); ++k) {
        block += float(a(m, k, 0).get()) * float(b(n, k, 0).get());
      }
      sum += block * (float(a_scales(m, first, 0)) * float(b_scales(n, first, 0)));
    }
    sums(m, n, 0) = Sum(sum);
  }
}

template <Format kFormat, class Sum>
void run(const Groups& groups, std::byte* /*workspace*/, const DeviceInfo& device, Stream stream) {
  launch<stand_in_kernel<kFormat, Sum>>({dim3(groups.count, kBlocksPerGroup), kThreads},
                                        GroupArrays<kFormat, Sum>(groups), device, stream);
}

size_t no_workspace(const DeviceInfo& /*device*/) { return 0; }

}  // namespace

GroupedGemm stand_in_gemm(Format format) {
  return with_format(format, [](auto constant) {
    return GroupedGemm{0, &no_workspace, &run<constant, UpSum>, &run<constant, DownSum>};
  });
}

}  // namespace moe4::cuda::blackwell
