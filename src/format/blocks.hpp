// Quantising one block to FP4, for weights and activations, on the host and on a GPU. NVFP4 follows
// ModelOpt and MXFP4 follows compressed-tensors, bit for bit, but for the scale of a block of
// zeros.
#pragma once

#include <cfloat>

#include "format/numbers.hpp"

namespace moe4 {

/// NaN if any value is: the bits of magnitudes order like integers, with NaN on top.
MOE4_HOST_DEVICE float largest_magnitude(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = bits_as<int32_t>(values[i]) & INT32_MAX;
    largest = bits > largest ? bits : largest;
  }
  return bits_as<float>(largest);
}

/// The global scale that gives the block which holds `peak` the largest block scale.
MOE4_HOST_DEVICE float global_scale_for(Format format, float peak) {
  return format == Format::nvfp4 && peak > 0 ? fmaxf(peak / (kE2M1Max * kE4M3Max), FLT_MIN) : 1;
}

/// The global scale that calibration gave NVFP4 activations, or 0 if it gave no usable one. Each
/// token then takes global_scale_for its own peak, so that no token depends on another.
MOE4_HOST_DEVICE float calibrated_scale(Format format, float input_scale) {
  const bool usable = format == Format::nvfp4 && input_scale >= FLT_MIN && input_scale <= FLT_MAX;
  return usable ? input_scale : 0;
}

/// The bits of a block's scale. They are NaN if its peak is not finite, which no code could show.
MOE4_HOST_DEVICE uint8_t block_scale_for(Format format, float peak, float global_scale) {
  if (!(peak <= FLT_MAX)) return format == Format::mxfp4 ? 0xFF : 0x7F;
  if (format == Format::nvfp4) {
    return encode_e4m3(fmaxf(peak / (kE2M1Max * global_scale), decode_e4m3(1)));
  }
  // Puts the peak in [3.5, 7), where it rounds to 4 or 6: clipping 7 to 6 costs no more than
  // rounding it to 8 would, and leaves the other values a finer grid.
  const int bits = static_cast<int>((bits_as<uint32_t>(peak) + (1U << 21)) >> 23) - 2;
  constexpr int kLargest = 252;  // 6 * 2^(252 - 127) is the last that FP32 holds.
  return bits < 0 ? 0 : bits < kLargest ? bits : kLargest;
}

/// Writes block_size(format) / 2 bytes of codes, and returns the bits of the block's scale.
MOE4_HOST_DEVICE uint8_t quantize_block(Format format, const float* values, float global_scale,
                                        uint8_t* codes) {
  const int size = block_size(format);
  const uint8_t scale = block_scale_for(format, largest_magnitude(values, size), global_scale);
  const float step = decode_scale(format, scale) * global_scale;
  for (int i = 0; i < size; i += 2) {
    codes[i / 2] = encode_e2m1(values[i] / step) | encode_e2m1(values[i + 1] / step) << 4;
  }
  return scale;
}

}  // namespace moe4
