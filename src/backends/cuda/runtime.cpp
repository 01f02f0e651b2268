#include "backends/cuda/runtime.hpp"

#include <cudaTypedefs.h>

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
    const std::string driver = driver_version();
    if (driver.empty()) fail(ErrorKind::unsupported, "no NVIDIA driver is installed");
    fail(ErrorKind::unsupported,
         "the NVIDIA driver supports CUDA {}, but this build needs CUDA {}; update the driver",
         driver, CUDART_VERSION / 1000);
  }
  if (status == cudaErrorNoDevice) {
    fail(ErrorKind::unsupported, "the NVIDIA driver shows no GPU; check CUDA_VISIBLE_DEVICES");
  }
  fail(status == cudaErrorMemoryAllocation ? ErrorKind::out_of_memory : ErrorKind::device,
       "CUDA failed to {}: {}", action, cudaGetErrorString(status));
}

namespace {

/// The driver's functions, found through the runtime so that moe4 loads without a driver.
struct ContextCalls {
  PFN_cuCtxGetCurrent_v4000 get_current = find<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set_current = find<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");

  template <class Function>
  static Function find(const char* name) {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
          "find a function of the driver");
    return reinterpret_cast<Function>(function);
  }
};

const ContextCalls& context_calls() {
  static const ContextCalls calls;
  return calls;
}

}  // namespace

DeviceScope::DeviceScope(int device) {
  check(cudaGetDevice(&previous_), "find the current device");
  switched_ = device != previous_;
  if (!switched_) return;
  CUcontext context = nullptr;
  context_calls().get_current(&context);
  had_context_ = context != nullptr;
  check(cudaSetDevice(device), "select the device");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has found the driver's functions.
DeviceScope::~DeviceScope() {
  if (!switched_) return;
  // Selecting a device starts a context there, which takes its memory. A thread that had none,
  // as any new one, must not leave one on device 0.
  if (had_context_) {
    cudaSetDevice(previous_);
  } else {
    context_calls().set_current(nullptr);
  }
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

/// Calls create(&handle), and returns an owner that ends with destroy(handle).
template <class Handle>
std::shared_ptr<Handle> own(const char* action, auto create, cudaError_t (*destroy)(Handle*)) {
  Handle* handle = nullptr;
  check(create(&handle), action);
  return {handle, destroy};
}

std::shared_ptr<CUgraphExec_st> capture(const std::function<void()>& work, cudaStream_t stream) {
  // Relaxed, so that other threads' calls neither fail nor spoil the capture.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "begin a capture");
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  const auto graph = own(
      "capture a graph", [&](cudaGraph_t* made) { return cudaStreamEndCapture(stream, made); },
      cudaGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  return own(
      "instantiate a graph",
      [&](cudaGraphExec_t* made) { return cudaGraphInstantiateWithFlags(made, graph.get(), 0); },
      cudaGraphExecDestroy);
}

class CudaPlatform final : public Platform {
 public:
  [[nodiscard]] int device_count() const override {
    int count = 0;
    check(cudaGetDeviceCount(&count), "count the devices");
    return count;
  }

  [[nodiscard]] int current_device() const override {
    int device = 0;
    check(cudaGetDevice(&device), "find the current device");
    return device;
  }

  [[nodiscard]] DeviceInfo describe(int device) const override {
    const int count = device_count();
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

  [[nodiscard]] size_t free_memory(int device) const override {
    const DeviceScope scope(device);
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measure the free memory");
    return free;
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

  void fill(void* to, int byte, size_t bytes, int device, Stream stream) const override {
    const DeviceScope scope(device);
    check(cudaMemsetAsync(to, byte, bytes, static_cast<cudaStream_t>(stream)), "fill memory");
  }

  [[nodiscard]] std::shared_ptr<void> stream_after(int device, Stream earlier) const override {
    const DeviceScope scope(device);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(earlier)), "wait for the stream");
    return own(
        "create a stream",
        [](cudaStream_t* made) { return cudaStreamCreateWithFlags(made, cudaStreamNonBlocking); },
        +[](cudaStream_t stream) {
          cudaStreamSynchronize(stream);
          return cudaStreamDestroy(stream);
        });
  }

  [[nodiscard]] Replay record(const std::function<void()>& work, int device, Stream stream,
                              const Clock& /*clock*/) const override {
    const DeviceScope scope(device);
    auto* const queue = static_cast<cudaStream_t>(stream);
    work();  // Loads the kernels.
    const auto make_event = [] {
      return own(
          "create an event", [](cudaEvent_t* made) { return cudaEventCreate(made); },
          cudaEventDestroy);
    };
    return [=, graph = capture(work, queue), start = make_event(), end = make_event()](int times) {
      const DeviceScope replaying(device);
      const auto launch = [&] { check(cudaGraphLaunch(graph.get(), queue), "launch a graph"); };
      launch();  // Keeps the GPU busy while the timed replays are queued.
      check(cudaEventRecord(start.get(), queue), "record an event");
      for (int i = 0; i < times; ++i) launch();
      check(cudaEventRecord(end.get(), queue), "record an event");
      check(cudaEventSynchronize(end.get()), "run a graph");
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "read a timer");
      return 1e-3 * milliseconds / times;
    };
  }
};

}  // namespace
}  // namespace cuda

std::string driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version == 0 ? "" : fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

const Platform& cuda_platform() {
  static const cuda::CudaPlatform instance;
  return instance;
}

}  // namespace moe4
