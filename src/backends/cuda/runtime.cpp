#include "backends/cuda/runtime.hpp"

#include <map>
#include <mutex>

#include "device/platform.hpp"
#include "fail.hpp"
#include "moe4/engine.hpp"

namespace moe4 {
namespace cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next launch would report this error again.
  if (status == cudaErrorInsufficientDriver) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0) fail(ErrorKind::unsupported, "no NVIDIA driver is installed");
    fail(ErrorKind::unsupported,
         "the NVIDIA driver supports CUDA {}.{}, but this build needs CUDA {}; update the driver",
         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (status == cudaErrorNoDevice) {
    fail(ErrorKind::unsupported, "the NVIDIA driver shows no GPU; check CUDA_VISIBLE_DEVICES");
  }
  fail(status == cudaErrorMemoryAllocation ? ErrorKind::out_of_memory : ErrorKind::device,
       "CUDA failed to {}: {}", action, cudaGetErrorString(status));
}

DeviceScope::DeviceScope(int device) {
  check(cudaGetDevice(&previous_), "find the current device");
  switched_ = device != previous_;
  if (switched_) check(cudaSetDevice(device), "select the device");
}

DeviceScope::~DeviceScope() {
  if (switched_) cudaSetDevice(previous_);
}

namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "describe the device");
  return value;
}

/// The default pool returns its memory at every synchronisation; ours keeps one call's scratch.
cudaMemPool_t scratch_pool(int device) {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const std::scoped_lock lock(mutex);
  cudaMemPool_t& pool = pools[device];
  if (pool == nullptr) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device};
    // The first call may come while a graph is being captured.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaError_t status = cudaMemPoolCreate(&pool, &properties);
    uint64_t kept = kMaxScratchBytes;
    if (status == cudaSuccess) {
      status = cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept);
    }
    cudaThreadExchangeStreamCaptureMode(&mode);
    check(status, "create a memory pool");
  }
  return pool;
}

class CudaPlatform final : public Platform {
 public:
  [[nodiscard]] int current_device() const override {
    int device = 0;
    check(cudaGetDevice(&device), "find the current device");
    return device;
  }

  [[nodiscard]] DeviceInfo describe(int device) const override {
    int count = 0;
    check(cudaGetDeviceCount(&count), "count the devices");
    require(device < count, "device is cuda:{}, but there are {} GPUs", device, count);
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "describe the device");
    const double transfers_per_second = 2e3 * attribute(cudaDevAttrMemoryClockRate, device);
    return {.device = {DeviceKind::cuda, device},
            .name = properties.name,
            .capability = properties.major * 10 + properties.minor,
            .multiprocessors = properties.multiProcessorCount,
            .shared_memory = properties.sharedMemPerBlockOptin,
            .memory = properties.totalGlobalMem,
            .l2_cache = static_cast<size_t>(properties.l2CacheSize),
            .bytes_per_second = transfers_per_second * properties.memoryBusWidth / 8,
            .cycles_per_second = 1e3 * attribute(cudaDevAttrClockRate, device)};
  }

  [[nodiscard]] Memory allocate(size_t bytes, int device) const override {
    const DeviceScope scope(device);
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), fmt::format("allocate {} bytes", bytes).c_str());
    return {static_cast<std::byte*>(memory), cudaFree};
  }

  [[nodiscard]] Memory borrow(size_t bytes, int device, Stream stream) const override {
    const DeviceScope scope(device);
    auto* const queue = static_cast<cudaStream_t>(stream);
    void* memory = nullptr;
    check(cudaMallocFromPoolAsync(&memory, bytes, scratch_pool(device), queue), "allocate scratch");
    return {static_cast<std::byte*>(memory), [device, queue](void* borrowed) {
              const DeviceScope owner(device);
              cudaFreeAsync(borrowed, queue);
            }};
  }

  void copy(void* to, const void* from, size_t bytes, int device, Stream stream) const override {
    const DeviceScope scope(device);
    auto* const queue = static_cast<cudaStream_t>(stream);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue), "copy");
    check(cudaStreamSynchronize(queue), "copy");
  }
};

}  // namespace
}  // namespace cuda

const Platform& cuda_platform() {
  static const cuda::CudaPlatform instance;
  return instance;
}

}  // namespace moe4
