// CUTLASS's block-scaled grouped GEMM, for both families.
#pragma once

#include "backends/cuda/blackwell/groups.cuh"

// CUTLASS's headers depend on their order.
// clang-format off
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

#include "backends/cuda/runtime.hpp"
#include "moe4/error.hpp"

namespace moe4::cuda::blackwell {

template <Family kFamily, Format kFormat>
struct Configuration;

template <Format kFormat>
struct Configuration<Family::sm100, kFormat> {
  using Architecture = cutlass::arch::Sm100;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_256>;
  using MainloopSchedule =
      std::conditional_t<kFormat == Format::mxfp4,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf4Sm100,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100>;
  using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm;
  static constexpr size_t kSharedMemory = cutlass::arch::sm100_smem_capacity_bytes;
  static constexpr int kPadding = 0;
};

template <Format kFormat>
struct Configuration<Family::sm120, kFormat> {
  using Architecture = cutlass::arch::Sm120;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_128>;
  using MainloopSchedule = cutlass::gemm::collective::KernelScheduleAuto;
  using EpilogueSchedule = cutlass::epilogue::collective::EpilogueScheduleAuto;
  static constexpr size_t kSharedMemory = cutlass::arch::sm120_smem_capacity_bytes;
  /// CUTLASS's count of stages leaves out their alignment, and would overflow with MXFP4.
  static constexpr int kPadding = 2048;
};

template <Family kFamily, Format kFormat, class Sum>
class CutlassGemm {
  using Config = Configuration<kFamily, kFormat>;
  using Element = std::conditional_t<kFormat == Format::mxfp4, cutlass::mx_float4_t<Code>,
                                     cutlass::nv_float4_t<Code>>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using Operation = cutlass::arch::OpClassBlockScaledTensorOp;
  using RowMajor = cutlass::layout::RowMajor;
  // The copy engine takes rows that are multiples of 16 bytes.
  static constexpr int kCodeAlignment = 32;
  static constexpr int kSumAlignment = 16 / sizeof(Sum);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename Config::Architecture, Operation, typename Config::Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Sum, RowMajor*, kSumAlignment,
      Sum, RowMajor*, kSumAlignment, typename Config::EpilogueSchedule>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Config::Architecture, Operation, Element, RowMajor*, kCodeAlignment, Element,
      cutlass::layout::ColumnMajor*, kCodeAlignment, float, typename Config::Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage) +
                                                        Config::kPadding>,
      typename Config::MainloopSchedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<GroupShape>,
                                                      Mainloop, Epilogue>;
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  /// No cast is needed here, so the types that the stand-in reads are those that CUTLASS does.
  static typename Kernel::Arguments arguments(const Groups& groups, const DeviceInfo& device) {
    const GroupArrays<kFormat, Sum> arrays(groups);
    const auto& a = arrays.activations;
    const auto& b = arrays.weights;
    return {.mode = cutlass::gemm::GemmUniversalMode::kGrouped,
            .problem_shape = {.num_groups = groups.count, .problem_shapes = arrays.shapes},
            .mainloop = {.ptr_A = a.codes,
                         .dA = a.strides,
                         .ptr_B = b.codes,
                         .dB = b.strides,
                         .ptr_SFA = a.scales,
                         .layout_SFA = a.scale_layouts,
                         .ptr_SFB = b.scales,
                         .layout_SFB = b.scale_layouts},
            .epilogue = {.thread = {.alpha = 1, .beta = 0},
                         .ptr_C = nullptr,
                         .dC = arrays.sum_strides,
                         .ptr_D = arrays.sums,
                         .dD = arrays.sum_strides},
            .hw_info = {.device_id = device.device.index, .sm_count = device.multiprocessors}};
  }

 public:
  static constexpr size_t kSharedBytes = Kernel::SharedStorageSize;
  static_assert(kSharedBytes <= Config::kSharedMemory);

  /// It holds each block's tensor maps, so does not depend on the groups.
  static size_t workspace_bytes(const DeviceInfo& device) {
    return Adapter::get_workspace_size(arguments({}, device));
  }

  static void run(const Groups& groups, std::byte* workspace, const DeviceInfo& device,
                  Stream stream) {
    // The scheduler reads the shapes before it waits for the kernel that writes them.
    constexpr bool kOverlapPredecessor = false;
    const cutlass::Status status =
        Adapter().run(arguments(groups, device), workspace, static_cast<cudaStream_t>(stream),
                      nullptr, kOverlapPredecessor);
    if (status == cutlass::Status::kSuccess) return;
    check(cudaGetLastError(), "launch the FP4 product");
    throw Error(ErrorKind::device, std::string("CUTLASS failed to launch the FP4 product: ") +
                                       cutlass::cutlassGetStatusString(status));
  }
};

template <Family kFamily, Format kFormat>
GroupedGemm cutlass_gemm() {
  using Up = CutlassGemm<kFamily, kFormat, UpSum>;
  using Down = CutlassGemm<kFamily, kFormat, DownSum>;
  const auto workspace_bytes = [](const DeviceInfo& device) {
    return std::max(Up::workspace_bytes(device), Down::workspace_bytes(device));
  };
  return {std::max(Up::kSharedBytes, Down::kSharedBytes), workspace_bytes, &Up::run, &Down::run};
}

}  // namespace moe4::cuda::blackwell
