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

template <CodeOrder kOrder>
void launch_slices(const StreamingCall& call, SliceTeam team, const DeviceInfo& device,
                   Stream stream) {
  const dim3 blocks(call.layout.down.chunks * team.blocks, call.slots.size());
  const size_t needed = sizeof(SliceShared) + team.warps * kRingBytes +
                        call.group_size * token_pitch(call.layout.padded_hidden());
  // Blocks that start while another kernel ends would crowd onto the first free SMs, unless each
  // takes so much shared memory that an SM has room only for its share.
  const int share = ceil_div(blocks.x * blocks.y, device.multiprocessors);
  const Grid grid{.blocks = blocks,
                  .threads = team.warps * kWarpSize,
                  .shared_bytes = std::max(needed, device.shared_memory / (share + 1)),
                  .cluster = static_cast<unsigned>(team.blocks)};
  if (call.x.plain()) {
    launch<slice_kernel<kOrder, true>>(grid, call, device, stream);
  } else {
    launch<slice_kernel<kOrder, false>>(grid, call, device, stream);
  }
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

void run_streaming(const Problem& problem, const Job& job, SliceTeam team) {
  const StreamingCall call{.packed = job.packed,
                           .layout = PackedLayout(problem),
                           .slots = SlotReader(job.slots),
                           .x = TokenReader(job.x),
                           .partials = Arena(job.scratch).take<uint32_t>(0),
                           .group_size = streaming_group_size(problem, job.slots.tokens),
                           .block_bits = std::countr_zero<unsigned>(team.blocks),
                           .warp_bits = std::countr_zero<unsigned>(team.warps),
                           .weights_on_input = problem.spec.weights_on_input,
                           .activation = problem.spec.activation,
                           .out = job.out};
  if (call.layout.order == CodeOrder::scattered) {
    launch_slices<CodeOrder::scattered>(call, team, problem.device, job.stream);
  } else {
    launch_slices<CodeOrder::nibbles>(call, team, problem.device, job.stream);
  }
  launch<sum_kernel>({dim3(problem.spec.hidden / kStripRows, job.slots.tokens), kSumThreads}, call,
                     problem.device, job.stream);
}

}  // namespace moe4::cuda
