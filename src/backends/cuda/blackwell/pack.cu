#include "backends/cuda/blackwell/steps.hpp"
#include "backends/cuda/launch.cuh"
#include "format/blocks.hpp"

namespace moe4::cuda::blackwell {
namespace {

constexpr int kThreads = 128;

struct PackParameters {
  Format format;
  WeightLayout layout;
  GlobalScales global_scales;
  Fp4Matrix gate;
  Fp4Matrix other;
  std::byte* expert;
};

/// A block packs one row, which may be padding that has only scales.
__global__ __launch_bounds__(kThreads) void pack_kernel(const __grid_constant__ PackParameters p) {
  const WeightLayout& layout = p.layout;
  const int row = blockIdx.x;
  const bool exists = row < layout.rows;
  const Fp4Matrix& source = row < layout.gate_rows ? p.gate : p.other;
  const int source_row = row < layout.gate_rows ? row : row - layout.gate_rows;
  auto* bytes = reinterpret_cast<uint8_t*>(p.expert);
  wait_for_predecessor();

  if (threadIdx.x == 0 && row == 0) {
    *reinterpret_cast<GlobalScales*>(bytes + layout.global_scales) = p.global_scales;
  }
  if (threadIdx.x == 0 && exists && layout.has_bias) {
    reinterpret_cast<float*>(bytes + layout.biases)[row] =
        source.bias.present() ? load_float(source.bias, 0, source_row) : 0;
  }
  const int block_bytes = block_size(p.format) / 2;
  for (int i = threadIdx.x; i < layout.row.padded_columns / 2; i += kThreads) {
    const int block = i / block_bytes;
    const bool inside = exists && i < layout.row.columns / 2;
    uint8_t scale = inside ? read_element<uint8_t>(source.scales, source_row, block) : 0;
    uint8_t pair = inside ? read_element<uint8_t>(source.codes, source_row, i) : 0;
    // The tensor cores' E4M3 has no sign, so the codes take it.
    if (p.format == Format::nvfp4 && (scale & 0x80) != 0) {
      scale ^= 0x80;
      pair ^= 0x88;
    }
    if (exists) bytes[layout.codes + layout.row.code_offset(row) + i] = pair;
    if (i % block_bytes == 0) bytes[layout.scales + layout.row.scale_offset(row, block)] = scale;
  }
}

}  // namespace

void pack_expert(const Problem& problem, const ExpertWeights& weights, std::byte* packed,
                 Stream stream) {
  const Format format = problem.spec.format;
  const auto pack = [&](const WeightLayout& layout, const Fp4Matrix& gate, const Fp4Matrix& other) {
    // Gate and up share one rounded input, and the larger scale clips less.
    const float input = std::max(calibrated_scale(format, gate.input_scale),
                                 calibrated_scale(format, other.input_scale));
    const GlobalScales scales{gate.global_scale, other.global_scale, input};
    launch<pack_kernel>({dim3(round_up(layout.rows, kAtomRows)), kThreads},
                        PackParameters{format, layout, scales, gate, other, packed}, problem.device,
                        stream);
  };
  const ExpertLayout layout(problem.spec);
  pack(layout.up, problem.spec.activation.gated() ? weights.gate : Fp4Matrix{}, weights.up);
  pack(layout.down, {}, weights.down);
}

}  // namespace moe4::cuda::blackwell
