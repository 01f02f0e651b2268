#include "backends/cuda/upload.hpp"

#include <deque>

#include "backends/cuda/runtime.hpp"
#include "device/transfer.hpp"
#include "layer/arena.hpp"
#include "layer/parallel.hpp"

namespace moe4::cuda {
namespace {

/// The device memory that all the threads' experts in transit may take together.
constexpr size_t kStagingBudget = size_t{160} << 20;

/// Pinning memory is slow, so each thread has little and fills one half while the other is sent.
constexpr int64_t kPinnedHalfBytes = int64_t{1} << 20;

template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>,
                              std::integral_constant<decltype(kDestroy), kDestroy>>;

/// Calls visit(matrix) for each part of an expert that is in host memory.
template <class Visit>
void for_each_host_part(ExpertWeights& weights, Visit visit) {
  for (Fp4Matrix* matrix : {&weights.gate, &weights.up, &weights.down}) {
    for (Matrix* part : {&matrix->codes, &matrix->scales, &matrix->bias}) {
      if (part->present() && part->device.kind == DeviceKind::cpu) visit(*part);
    }
  }
}

int64_t row_bytes(const Matrix& matrix) { return matrix.columns * size_of(matrix.dtype); }

/// One thread's way to the device.
class Channel {
 public:
  explicit Channel(Device device) : device_(device) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    stream_.reset(stream);
    for (auto& owner : sent_) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
      owner.reset(event);
    }
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }

  /// Makes room for `bytes` of staged weights. Only the first call normally allocates.
  void reserve(size_t bytes) {
    if (bytes <= capacity_) return;
    check(cudaStreamSynchronize(stream()), "pack weights");
    staging_ = allocate(bytes, device_);
    capacity_ = bytes;
    void* pinned = nullptr;
    check(cudaMallocHost(&pinned, 2 * kPinnedHalfBytes), "allocate pinned memory");
    pinned_.reset(pinned);
  }

  /// Sends the parts that are in host memory, and points `weights` at their copies.
  void stage(ExpertWeights& weights) {
    reserve(staged_bytes(weights));
    Arena arena(staging_.get());
    for_each_host_part(weights, [&](Matrix& part) {
      auto* to = arena.take<std::byte>(part.rows * row_bytes(part));
      send(to, part);
      part = Matrix::dense(to, part.dtype, part.rows, part.columns, device_);
    });
  }

  static size_t staged_bytes(ExpertWeights weights) {
    Arena arena;
    bool any = false;
    for_each_host_part(weights, [&](const Matrix& part) {
      arena.take<std::byte>(part.rows * row_bytes(part));
      any = true;
    });
    return any ? arena.bytes() : 0;
  }

 private:
  void send(std::byte* to, const Matrix& from) {
    static_assert(kMaxWidth * sizeof(double) <= kPinnedHalfBytes);
    const int64_t rows_at_once = kPinnedHalfBytes / row_bytes(from);
    for (int64_t row = 0; row < from.rows; row += rows_at_once, half_ ^= 1) {
      const Matrix piece = from.slice_rows(row, std::min(rows_at_once, from.rows - row));
      std::byte* buffer = static_cast<std::byte*>(pinned_.get()) + half_ * kPinnedHalfBytes;
      check(cudaEventSynchronize(sent_[half_].get()), "upload weights");
      copy_dense(buffer, piece);
      check(cudaMemcpyAsync(to + row * row_bytes(from), buffer, piece.rows * row_bytes(from),
                            cudaMemcpyHostToDevice, stream()),
            "upload weights");
      check(cudaEventRecord(sent_[half_].get(), stream()), "upload weights");
    }
  }

  Device device_;
  Owned<cudaStream_t, &cudaStreamDestroy> stream_;
  std::array<Owned<cudaEvent_t, &cudaEventDestroy>, 2> sent_;
  Owned<void*, &cudaFreeHost> pinned_;
  Memory staging_;
  size_t capacity_ = 0;
  int half_ = 0;
};

}  // namespace

void upload_experts(const Problem& problem, const ExpertSource& source, std::span<const int> rows,
                    const ExpertPacker& pack, Stream stream) {
  if (rows.empty()) return;
  const Device device = problem.device.device;
  const DeviceScope scope(device.index);
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "wait for the stream");

  // Allocating first means that running out of memory leaves the old weights whole.
  const size_t bytes = Channel::staged_bytes(source(rows.front()));
  const size_t threads =
      std::clamp<size_t>(kStagingBudget / (bytes + 1), 1, loader_threads(rows.size()));
  std::deque<Channel> channels;
  while (channels.size() < threads) channels.emplace_back(device).reserve(bytes);

  parallel_load(rows.size(), threads, [&](size_t index, size_t thread) {
    // A new thread has no current device, and restoring device 0 would start a context there.
    check(cudaSetDevice(device.index), "select the device");
    Channel& channel = channels[thread];
    ExpertWeights weights = source(rows[index]);
    channel.stage(weights);
    pack(weights, rows[index], channel.stream());
    check(cudaStreamSynchronize(channel.stream()), "pack weights");
  });
}

}  // namespace moe4::cuda
