#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace moe4 {

enum class DeviceKind { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// Reads "cpu", "cuda" (the current device) or "cuda:1".
Device parse_device(std::string_view text);
std::string to_string(Device device);

/// What backend selection knows of a device, real or described.
struct DeviceInfo {
  Device device;
  std::string name;
  int capability = 0;        ///< 90 for SM 9.0; 0 for a CPU.
  int multiprocessors = 0;   ///< Kernels size their grids to this; on a CPU, their threads.
  size_t shared_memory = 0;  ///< The most that one block may use.
  size_t memory = 0;
  size_t l2_cache = 0;           ///< On a CPU, the last level.
  double bytes_per_second = 0;   ///< Nominal memory bandwidth.
  double cycles_per_second = 0;  ///< Nominal core clock.
};

/// Throws, with the cause, if the device cannot be used.
DeviceInfo describe(Device device);

/// A cudaStream_t. The CPU ignores it.
using Stream = void*;

/// Memory that is released when the last copy of the pointer goes.
using Memory = std::shared_ptr<std::byte>;

/// Where a host wants weights to come from. Results are aligned to kAlignment.
using Allocator = std::function<Memory(size_t bytes, Device device)>;

/// Packed weights start on a multiple of this many bytes.
inline constexpr size_t kAlignment = 64;

Memory allocate(size_t bytes, Device device);

/// Copies between any two devices, after the stream's earlier work, and waits for the copy.
void copy(void* to, Device to_device, const void* from, Device from_device, size_t bytes,
          Stream stream = nullptr);

}  // namespace moe4
