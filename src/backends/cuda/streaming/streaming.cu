#include "backends/cuda/streaming/streaming.hpp"

#include <bit>

#include "backends/cuda/streaming/slice_kernel.cuh"
#include "backends/cuda/streaming/sum_kernel.cuh"
#include "layer/arena.hpp"

namespace moe4::cuda {
namespace {

constexpr int kMaxSlots = 128;
constexpr int64_t kMaxPartialBytes = int64_t{64} << 20;

int tokens_that_fit(const Problem& problem) {
  // Up to this much, two blocks share an SM of Hopper.
  const int limit = static_cast<int>(std::min<size_t>(problem.device.shared_memory, 112 << 10));
  return (limit - sizeof(SliceShared) - kMaxSliceWarps * kRingBytes) /
         token_pitch(PackedLayout(problem).padded_hidden());
}

int64_t partial_bytes_per_token(const Problem& problem) {
  const PackedLayout layout(problem);
  return int64_t{problem.spec.top_k} * layout.down.chunks * layout.padded_hidden() * 2;
}

template <CodeOrder kOrder, bool kPlain>
void launch_slices(const StreamingCall& call, int warps, const DeviceInfo& device, Stream stream) {
  const dim3 blocks(call.layout.down.chunks, call.slots.size());
  const size_t needed = sizeof(SliceShared) + warps * kRingBytes +
                        call.group_size * token_pitch(call.layout.padded_hidden());
  // Blocks that start while another kernel ends would crowd onto the first free SMs, unless each
  // takes so much shared memory that an SM has room only for its share.
  const int share = ceil_div(blocks.x * blocks.y, device.multiprocessors);
  const Grid grid{blocks, warps * kWarpSize, std::max(needed, device.shared_memory / (share + 1))};
  if (warps == kMaxSliceWarps) {
    launch<slice_kernel<kOrder, kPlain, kMaxSliceWarps>>(grid, call, device, stream);
  } else {
    launch<slice_kernel<kOrder, kPlain, kMaxSliceWarps / 2>>(grid, call, device, stream);
  }
}

template <CodeOrder kOrder>
auto slice_launcher(bool plain) {
  return plain ? launch_slices<kOrder, true> : launch_slices<kOrder, false>;
}

}  // namespace

int64_t most_streaming_tokens(const Problem& problem) {
  if (tokens_that_fit(problem) == 0) return 0;
  return std::min<int64_t>(kMaxSlots / problem.spec.top_k,
                           kMaxPartialBytes / partial_bytes_per_token(problem));
}

int streaming_group_size(const Problem& problem, int64_t tokens) {
  return static_cast<int>(std::min({std::bit_ceil<uint64_t>(tokens), uint64_t{kMaxGroupSize},
                                    std::bit_floor<uint64_t>(tokens_that_fit(problem))}));
}

size_t streaming_scratch_bytes(const Problem& problem, int64_t tokens) {
  Arena arena;
  arena.take<std::byte>(std::min(tokens, most_streaming_tokens(problem)) *
                        partial_bytes_per_token(problem));
  return arena.bytes();
}

void run_streaming(const Problem& problem, const Job& job, int warps) {
  const StreamingCall call{.packed = job.packed,
                           .layout = PackedLayout(problem),
                           .slots = SlotReader(job.slots),
                           .x = TokenReader(job.x),
                           .partials = Arena(job.scratch).take<uint32_t>(0),
                           .group_size = streaming_group_size(problem, job.slots.tokens),
                           .weights_on_input = problem.spec.weights_on_input,
                           .activation = problem.spec.activation,
                           .out = job.out};
  const auto launch_first = call.layout.order == CodeOrder::scattered
                                ? slice_launcher<CodeOrder::scattered>(call.x.plain())
                                : slice_launcher<CodeOrder::nibbles>(call.x.plain());
  launch_first(call, warps, problem.device, job.stream);
  launch<sum_kernel>({dim3(problem.spec.hidden / kStripRows, job.slots.tokens), kSumThreads}, call,
                     problem.device, job.stream);
}

}  // namespace moe4::cuda
