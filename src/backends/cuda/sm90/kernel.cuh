// The Hopper kernel for many tokens: one persistent launch runs both products of every tile.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/sm90/consumer.cuh"
#include "backends/cuda/sm90/producer.cuh"

namespace moe4::cuda::sm90 {

template <class Block>
__global__ __launch_bounds__(Block::kThreads,
                             1) void tiles_kernel(const __grid_constant__ TileParameters p) {
  static_assert(sizeof(Block) <= kSharedMemory);
  extern __shared__ __align__(1024) std::byte shared_memory[];
  Block& block = *reinterpret_cast<Block*>(shared_memory);
  block.initialize(p.call);
  wait_for_predecessor();
  release_successor();

  const int warp = warp_index();
  if (warp < Block::kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<Block::kConsumerRegisters>();
    Consumer<Block>(block, p, warp).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<Block::kProducerRegisters>();
    const int role = warp - Block::kConsumerWarps;
    if (role < kGatherWarps) {
      Gatherer<Block>(block, p, role).run();
    } else if (role == kGatherWarps) {
      schedule_and_load_weights(block, p);
    } else {
      send_results(block, p);
    }
  }
}

template <int kShapeIndex>
void launch_tiles(const TileParameters& parameters, const DeviceInfo& device, Stream stream) {
  using Shaped = Block<kShapeIndex>;
  launch<tiles_kernel<Shaped>>({dim3(device.multiprocessors), Shaped::kThreads, sizeof(Shaped)},
                               parameters, device, stream);
}

}  // namespace moe4::cuda::sm90
