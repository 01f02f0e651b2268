// Small steps that the kernels share.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "backends/cuda/codes.cuh"

/// For a large lambda that uses its caller's registers, which a real call would move to memory.
#define MOE4_INLINE __attribute__((always_inline))

namespace moe4::cuda {

inline constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

/// The shuffle tells the compiler that the whole warp agrees.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x / kWarpSize), 0);
}

/// Hides where a value came from, so that a loop keeps it in a register and does not derive it
/// again.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  return __shfl_sync(kWholeWarp, value, lane_index());
}

__device__ __forceinline__ float warp_sum(float value) {
  for (int step = 1; step < kWarpSize; step *= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

/// Lane t of each four gets word t of all four.
__device__ __forceinline__ uint4 transpose_quad(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = (lane_index() & distance) != 0;
    const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  exchange(a, b, 1);
  exchange(c, d, 1);
  exchange(a, c, 2);
  exchange(b, d, 2);
  return {a, b, c, d};
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ __forceinline__ T load_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

/// Starts a copy of 16 bytes into shared memory.
__device__ __forceinline__ void copy_unit_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

/// An L2 policy for weights that are read once, so that they do not push out what is read again.
__device__ __forceinline__ uint64_t read_once_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// copy_unit_async, for bytes that are read once. Where `to` has a term that the whole warp shares,
/// ptxas 13.0 encodes the policy as an illegal instruction. So callers keep `to` in each lane, and
/// only the target that has run the code takes the policy.
__device__ __forceinline__ void stream_unit_async(uint32_t to, const void* from) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(read_once_policy())
               : "memory");
#else
  copy_unit_async(to, from);
#endif
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void commit_copies() { cute::cp_async_fence(); }

/// Waits until at most this many of the thread's committed groups of copies are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
}

__device__ __forceinline__ float2 unpack_bf16(uint32_t pair) {
  return {bits_as<float>(pair << 16), bits_as<float>(pair & 0xFFFF0000)};
}

/// sums += 16 rows x 16 columns times 8 tokens. Lane 4g + t gets rows g, g, g + 8, g + 8 of tokens
/// 2t, 2t + 1, 2t, 2t + 1.
__device__ __forceinline__ void multiply_step(float (&sums)[4], const Fragment& rows,
                                              uint32_t tokens_low, uint32_t tokens_high) {
  cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(sums[0], sums[1], sums[2], sums[3], rows.words[0],
                                            rows.words[1], rows.words[2], rows.words[3], tokens_low,
                                            tokens_high, sums[0], sums[1], sums[2], sums[3]);
}

}  // namespace moe4::cuda
