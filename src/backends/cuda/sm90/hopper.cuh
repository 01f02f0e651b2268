// Hopper's asynchronous instructions, in the forms that the kernel uses.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>

#include <cuda/atomic>
#include <cuda/ptx>
#include <utility>

#include "backends/cuda/warp.cuh"

namespace moe4::cuda::sm90 {

namespace ptx = ::cuda::ptx;

inline constexpr int kWarpgroupThreads = 128;

using Barrier = cutlass::arch::ClusterTransactionBarrier;

__device__ __forceinline__ uint64_t* handle_of(Barrier& barrier) {
  return reinterpret_cast<uint64_t*>(&barrier);
}

/// A position in a ring of buffers, with the parity that its barriers have on this lap. It counts
/// bytes, so that a main loop need not multiply.
template <class Element, int kSize>
struct RingCursor {
  uint32_t offset = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ Element& in(Element (&ring)[kSize]) const {
    return *reinterpret_cast<Element*>(reinterpret_cast<std::byte*>(ring) + offset);
  }

  __device__ __forceinline__ void advance() {
    const bool wraps = offset == (kSize - 1) * sizeof(Element);
    offset = wraps ? 0 : offset + sizeof(Element);
    parity ^= wraps ? 1 : 0;
  }
};

__device__ __forceinline__ uint64_t ordinary_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

/// Starts a copy from global memory, whose bytes `barrier` counts.
__device__ __forceinline__ void load_bulk(void* to, const void* from, uint32_t bytes,
                                          Barrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

/// Where a step's 32 bytes of each token are in shared memory. `unit_stride` is from a unit to the
/// next; the swizzled form has its own rule.
__device__ __forceinline__ cute::GmmaDescriptor describe_tokens(bool swizzled, int unit_stride) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(
      swizzled ? cute::SM90::GMMA::LayoutType::B128 : cute::SM90::GMMA::LayoutType::INTERLEAVE);
  descriptor.bitfield.leading_byte_offset_ = swizzled ? 1 : unit_stride / kUnitBytes;
  descriptor.bitfield.stride_byte_offset_ = swizzled ? 64 : 8;
  return descriptor;
}

/// What a descriptor adds to say where its tokens start.
__device__ __forceinline__ uint32_t unit_address(const void* pointer) {
  return shared_address(pointer) / kUnitBytes % 0x4000;
}

/// Starts sums += a slab's 64 rows x one step, times 2 * kSums tokens.
template <bool kFp8, int kSums>
__device__ __forceinline__ void multiply_async(float (&sums)[kSums], const Fragment& rows,
                                               uint64_t tokens) {
  using Element = std::conditional_t<kFp8, cute::float_e4m3_t, cute::bfloat16_t>;
  using Shape = cute::Shape<cute::_64, cute::Int<2 * kSums>, cute::Int<kFp8 ? 32 : 16>>;
  using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape>());
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) MOE4_INLINE {
    Instruction::fma(rows.words[0], rows.words[1], rows.words[2], rows.words[3], tokens,
                     sums[kIndex]...);
  }(std::make_index_sequence<kSums>{});
}

/// Stores 8 x 8 blocks transposed, if `wanted`. Lane 8b + r passes where block b's row r goes.
template <int kBlocks>
__device__ __forceinline__ void store_transposed(uint32_t address,
                                                 const uint32_t (&blocks)[kBlocks], bool wanted) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %2, 0;"
        " @p stmatrix.sync.aligned.x1.trans.m8n8.shared.b16 [%0], {%1};}" ::"r"(address),
        "r"(blocks[0]), "r"(int{wanted}));
  } else {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %3, 0;"
        " @p stmatrix.sync.aligned.x2.trans.m8n8.shared.b16 [%0], {%1, %2};}" ::"r"(address),
        "r"(blocks[0]), "r"(blocks[1]), "r"(int{wanted}));
  }
}

/// Keeps the compiler from moving a register's definition or use past this point.
template <class Word, int kCount>
__device__ __forceinline__ void pin(Word (&registers)[kCount]) {
#pragma unroll
  for (Word& value : registers) cute::warpgroup_fence_operand(value);
}

}  // namespace moe4::cuda::sm90
