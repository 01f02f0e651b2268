// The grouped product of FP4 matrices: the one step that needs Blackwell.
#pragma once

#include "moe4/device.hpp"
#include "moe4/spec.hpp"
#include "portable.hpp"

namespace moe4::cuda::blackwell {

/// Device memory that describes some products, as GroupArrays lays it out.
struct Groups {
  static constexpr size_t kBytesEach = 128;
  static constexpr size_t kArrayAlignment = 16;

  std::byte* arrays = nullptr;
  int count = 0;

  static size_t capacity(int count) { return round_up(count, kArrayAlignment); }
  static size_t bytes(int count) { return capacity(count) * kBytesEach; }
};

/// For each group, sums = activations * transpose(weights), with block scales but no global ones.
struct GroupedGemm {
  using Run = void (*)(const Groups& groups, std::byte* workspace, const DeviceInfo& device,
                       Stream stream);

  size_t shared_bytes;
  size_t (*workspace_bytes)(const DeviceInfo& device);
  /// Stores FP32. Rounding these sums to BF16 would flip enough of the next FP4 codes to move the
  /// result by 3%, and a fault of that size could then not be told from the reference.
  Run up;
  Run down;  ///< Stores BF16.
};

enum class Family { sm100, sm120 };

template <Family kFamily, Format kFormat>
GroupedGemm cutlass_gemm();

/// For tests on other GPUs: a plain, slow kernel that reads the same arguments.
GroupedGemm stand_in_gemm(Format format);

}  // namespace moe4::cuda::blackwell
