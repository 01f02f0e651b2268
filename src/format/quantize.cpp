#include "moe4/quantize.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "fail.hpp"
#include "format/blocks.hpp"
#include "format/elements.hpp"
#include "layer/parallel.hpp"
#include "layer/validation.hpp"

namespace moe4 {
namespace {

void expect_layout(Format format, const Matrix& values, const Matrix& codes, const Matrix& scales) {
  require(values.columns % block_size(format) == 0,
          "values has {} columns, but {} needs a multiple of {}", values.columns, to_string(format),
          block_size(format));
  for (const auto& [name, matrix] :
       {NamedMatrix{"values", values}, {"codes", codes}, {"scales", scales}}) {
    require(matrix.device.kind == DeviceKind::cpu, "{} is on {}, but must be in host memory", name,
            to_string(matrix.device));
  }
  expect("values", values, values.rows, values.columns, kFloatTypes);
  expect("codes", codes, values.rows, values.columns / 2, kByteTypes);
  expect("scales", scales, values.rows, values.columns / block_size(format), kByteTypes);
}

/// Calls body(row, buffer) for each row, on several threads. A buffer holds one row of floats.
template <class Body>
void for_each_row(const Matrix& values, Body body) {
  const int64_t run = ceil_div(int64_t{1} << 18, values.columns);
  const size_t runs = ceil_div(values.rows, run);
  parallel_load(runs, loader_threads(runs), [&](size_t index, size_t /*thread*/) {
    std::vector<float> buffer(values.columns);
    const int64_t first = static_cast<int64_t>(index) * run;
    for (int64_t row = first; row < std::min(first + run, values.rows); ++row) {
      body(row, std::span(buffer));
    }
  });
}

/// Takes the view by value, so that the compiler sees that the loop cannot change it.
void load_row(const Matrix values, int64_t row, std::span<float> to) {
  for (int64_t i = 0; i < std::ssize(to); ++i) to[i] = load_float(values, row, i);
}

float finite_peak(const Matrix& values) {
  std::vector<float> peaks(values.rows);
  for_each_row(values, [&](int64_t row, std::span<float> buffer) {
    load_row(values, row, buffer);
    peaks[row] = largest_magnitude(buffer.data(), values.columns);
    require(std::isfinite(peaks[row]), "values has {} in row {}, but must be finite", peaks[row],
            row);
  });
  return largest_magnitude(peaks.data(), values.rows);
}

}  // namespace

float quantize(Format format, const Matrix& values, const Matrix& codes, const Matrix& scales) {
  expect_layout(format, values, codes, scales);
  expect_apart({"codes", codes}, {{"values", values}, {"scales", scales}});
  expect_apart({"scales", scales}, {{"values", values}});
  const float global_scale = global_scale_for(format, finite_peak(values));
  const int size = block_size(format);
  for_each_row(values, [=](int64_t row, std::span<float> buffer) {
    load_row(values, row, buffer);
    for (int64_t index = 0; index < scales.columns; ++index) {
      std::array<uint8_t, block_size(Format::mxfp4) / 2> pairs{};
      *scales.at(row, index) =
          std::byte{quantize_block(format, &buffer[index * size], global_scale, pairs.data())};
      for (int i = 0; i < size / 2; ++i) *codes.at(row, index * size / 2 + i) = std::byte{pairs[i]};
    }
  });
  return global_scale;
}

void dequantize(Format format, const Fp4Matrix& matrix, const Matrix& values) {
  expect_layout(format, values, matrix.codes, matrix.scales);
  expect("values", values, values.rows, values.columns, token_types({}), {});
  expect_apart({"values", values}, {{"codes", matrix.codes}, {"scales", matrix.scales}});
  std::array<float, 16> levels{};
  for (uint32_t code = 0; code < levels.size(); ++code) levels[code] = decode_e2m1(code);
  const int size = block_size(format);
  for_each_row(values, [=](int64_t row, std::span<float> buffer) {
    for (int64_t index = 0; index < matrix.scales.columns; ++index) {
      const auto scale = read_element<uint8_t>(matrix.scales, row, index);
      const float step = decode_scale(format, scale) * matrix.global_scale;
      for (int64_t i = index * size / 2; i < (index + 1) * size / 2; ++i) {
        const auto pair = read_element<uint8_t>(matrix.codes, row, i);
        buffer[2 * i] = levels[pair & 0xF] * step;
        buffer[2 * i + 1] = levels[pair >> 4] * step;
      }
    }
    for (int64_t i = 0; i < values.columns; ++i) store_float(values, row, i, buffer[i]);
  });
}

}  // namespace moe4
