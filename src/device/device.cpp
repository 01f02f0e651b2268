#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "device/platform.hpp"
#include "device/processors.hpp"
#include "fail.hpp"
#include "moe4/support.hpp"
#include "portable.hpp"

namespace moe4 {
namespace {

/// The value of a file's first "key: value" line with this key, or nothing.
std::string proc_value(const char* file, std::string_view key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with(key) && colon != std::string::npos) return line.substr(colon + 2);
  }
  return {};
}

/// The number that follows the prefix and ends the text, or -1.
int number_after(std::string_view prefix, std::string_view text) {
  int number = -1;
  const bool whole =
      text.starts_with(prefix) &&
      std::from_chars(text.begin() + prefix.size(), text.end(), number).ptr == text.end();
  return whole ? number : -1;
}

/// The most for one block, by the CUDA programming guide. Later GPUs get the least of recent ones.
size_t shared_memory_kib(int capability) {
  if (capability < 80) return 64;
  if (capability == 80 || capability == 87) return 163;
  return capability >= 90 && capability < 120 ? 227 : 99;
}

class HostPlatform final : public Platform {
 public:
  [[nodiscard]] int device_count() const override { return 1; }
  [[nodiscard]] int current_device() const override { return 0; }

  [[nodiscard]] DeviceInfo describe(int /*device*/) const override {
    static const std::string model = proc_value("/proc/cpuinfo", "model name");
    return {.name = model.empty() ? "the CPU" : model,
            .multiprocessors = cpu_threads(),
            .memory = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)),
            .l2_cache = static_cast<size_t>(
                std::max({0L, sysconf(_SC_LEVEL2_CACHE_SIZE), sysconf(_SC_LEVEL3_CACHE_SIZE)}))};
  }

  /// Counting the page cache, which gives way.
  [[nodiscard]] size_t free_memory(int /*device*/) const override {
    return 1024 * std::strtoull(proc_value("/proc/meminfo", "MemAvailable").c_str(), nullptr, 10);
  }

  [[nodiscard]] Memory allocate(size_t bytes, int /*device*/) const override {
    void* memory = std::aligned_alloc(kAlignment, round_up(bytes + 1, kAlignment));
    if (memory == nullptr) fail(ErrorKind::out_of_memory, "cannot allocate {} bytes", bytes);
    return {static_cast<std::byte*>(memory), std::free};
  }

  [[nodiscard]] Memory borrow(size_t bytes, int device, Stream /*stream*/) const override {
    return allocate(bytes, device);
  }

  void copy(void* to, const void* from, size_t bytes, int /*device*/,
            Stream /*stream*/) const override {
    std::memcpy(to, from, bytes);
  }

  void fill(void* to, int byte, size_t bytes, int /*device*/, Stream /*stream*/) const override {
    std::memset(to, byte, bytes);
  }

  [[nodiscard]] std::shared_ptr<void> stream_after(int /*device*/,
                                                   Stream /*earlier*/) const override {
    return nullptr;
  }

  [[nodiscard]] Replay record(const std::function<void()>& work, int /*device*/, Stream /*stream*/,
                              const Clock& clock) const override {
    return [work, clock](int times) {
      const double start = clock();
      for (int i = 0; i < times; ++i) work();
      return (clock() - start) / times;
    };
  }
};

}  // namespace

const Platform& platform(DeviceKind kind) {
  static const HostPlatform host;
  if (kind == DeviceKind::cpu) return host;
#ifdef MOE4_WITH_CUDA
  return cuda_platform();
#else
  fail(ErrorKind::unsupported,
       "this build of moe4 has no CUDA code; rebuild it with MOE4_CUDA=ON, or use the CPU");
#endif
}

#ifndef MOE4_WITH_CUDA
std::string driver_version() { return {}; }
#endif

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Device parse_device(std::string_view text) {
  if (text == "cpu") return {};
  if (text == "cuda") return {DeviceKind::cuda, platform(DeviceKind::cuda).current_device()};
  const int index = number_after("cuda:", text);
  require(index >= 0, "device is '{}', but must be 'cpu', 'cuda' or 'cuda:N'", text);
  return {DeviceKind::cuda, index};
}

std::string to_string(Device device) {
  return device.kind == DeviceKind::cpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

DeviceInfo describe(Device device) { return platform(device.kind).describe(device.index); }

DeviceInfo assume_device(std::string_view name) {
  const int capability = number_after("sm_", name);
  require(capability >= 10, "the assumed GPU is '{}', but must be named like sm_90 or sm_120",
          name);
  return {.device = {DeviceKind::cuda, 0},
          .name = fmt::format("an assumed SM {}.{} GPU", capability / 10, capability % 10),
          .capability = capability,
          .multiprocessors = 128,
          .shared_memory = shared_memory_kib(capability) << 10,
          .l2_cache = size_t{48} << 20,
          .bytes_per_second = 2e12,
          .cycles_per_second = 1.8e9};
}

Memory allocate(size_t bytes, Device device) {
  return platform(device.kind).allocate(bytes, device.index);
}

void copy(void* to, Device to_device, const void* from, Device from_device, size_t bytes,
          Stream stream) {
  if (bytes == 0) return;
  const Device driver = to_device.kind == DeviceKind::cpu ? from_device : to_device;
  platform(driver.kind).copy(to, from, bytes, driver.index, stream);
}

}  // namespace moe4
