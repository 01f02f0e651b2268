#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <cstring>

#include "device/platform.hpp"
#include "device/processors.hpp"
#include "fail.hpp"
#include "portable.hpp"

namespace moe4 {
namespace {

class HostPlatform final : public Platform {
 public:
  [[nodiscard]] int current_device() const override { return 0; }

  [[nodiscard]] DeviceInfo describe(int /*device*/) const override {
    return {.name = "the CPU",
            .multiprocessors = cpu_threads(),
            .memory = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE))};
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

Device parse_device(std::string_view text) {
  if (text == "cpu") return {};
  if (text == "cuda") return {DeviceKind::cuda, platform(DeviceKind::cuda).current_device()};
  constexpr std::string_view kPrefix = "cuda:";
  int index = -1;
  const bool numbered =
      text.starts_with(kPrefix) &&
      std::from_chars(text.begin() + kPrefix.size(), text.end(), index).ptr == text.end();
  require(numbered && index >= 0, "device is '{}', but must be 'cpu', 'cuda' or 'cuda:N'", text);
  return {DeviceKind::cuda, index};
}

std::string to_string(Device device) {
  return device.kind == DeviceKind::cpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

DeviceInfo describe(Device device) { return platform(device.kind).describe(device.index); }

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
