#pragma once

#include "moe4/weights.hpp"

namespace moe4 {

/// Rounds floating-point `values` [rows, columns] to nearest, and returns the global scale, which
/// is 1 for MXFP4. The outputs are `codes`, u8 [rows, columns / 2], and `scales`, u8
/// [rows, columns / block]. All are in host memory, with any strides. Refuses NaN and infinity.
float quantize(Format format, const Matrix& values, const Matrix& codes, const Matrix& scales);

/// Writes code * (scale * global scale) to the output `values`: FP32, BF16 or FP16, in host memory.
/// The matrix's bias and input scale play no part.
void dequantize(Format format, const Fp4Matrix& matrix, const Matrix& values);

}  // namespace moe4
