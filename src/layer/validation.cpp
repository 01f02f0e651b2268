#include "layer/validation.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "device/transfer.hpp"
#include "fail.hpp"
#include "format/elements.hpp"

namespace moe4 {
namespace {

/// Calls visit(name, matrix, rows, columns) for each matrix that the spec's experts have.
template <class Visit>
void for_each_matrix(const LayerSpec& spec, const ExpertWeights& weights, int expert, Visit visit) {
  const auto name = [&](const char* role) { return fmt::format("expert {}'s {}", expert, role); };
  if (spec.activation.gated()) visit(name("gate"), weights.gate, spec.intermediate, spec.hidden);
  visit(name("up"), weights.up, spec.intermediate, spec.hidden);
  visit(name("down"), weights.down, spec.hidden, spec.intermediate);
}

bool has_nan(Format format, const Matrix& scales, int64_t row) {
  uint8_t found = 0;
  const auto* bytes = reinterpret_cast<const uint8_t*>(scales.at(row, 0));
  for (int64_t i = 0; i < scales.columns; ++i) {
    found |= static_cast<uint8_t>(is_nan_scale(format, bytes[i * scales.column_stride]));
  }
  return found != 0;
}

}  // namespace

std::span<const DType> token_types(Device device) {
  return std::span(kFloatTypes).first(device.kind == DeviceKind::cpu ? 3 : 2);
}

void expect(std::string_view name, const Matrix& matrix, int64_t rows, int64_t columns,
            std::span<const DType> types) {
  require(matrix.present(), "{} is missing or empty, but must have shape [{}, {}]", name, rows,
          columns);
  require(matrix.rows == rows && matrix.columns == columns,
          "{} has shape [{}, {}], but must have shape [{}, {}]", name, matrix.rows, matrix.columns,
          rows, columns);
  if (std::ranges::find(types, matrix.dtype) == types.end()) {
    std::vector<std::string_view> allowed;
    for (const DType type : types) allowed.push_back(to_string(type));
    fail(ErrorKind::invalid_argument, "{} is {}, but must be {}", name, to_string(matrix.dtype),
         fmt::join(allowed, " or "));
  }
  require(matrix.data != nullptr || rows == 0, "{} has a null data pointer", name);
}

void expect(std::string_view name, const Matrix& matrix, int64_t rows, int64_t columns,
            std::span<const DType> types, Device device) {
  if (matrix.present() && matrix.device != device) {
    fail(ErrorKind::invalid_argument, "{} is on {}, but the layer is on {}", name,
         to_string(matrix.device), to_string(device));
  }
  expect(name, matrix, rows, columns, types);
  require(reinterpret_cast<uintptr_t>(matrix.data) % size_of(matrix.dtype) == 0,
          "{} is at {}, but must be aligned to its {}-byte elements", name, matrix.data,
          size_of(matrix.dtype));
}

void expect_contiguous(std::string_view name, const Matrix& matrix) {
  if (matrix.rows == 0) return;
  require((matrix.columns <= 1 || matrix.column_stride == 1) &&
              (matrix.rows <= 1 || matrix.row_stride == matrix.columns),
          "{} has strides [{}, {}], but must be contiguous", name, matrix.row_stride,
          matrix.column_stride);
}

void expect_token_count(int64_t tokens) {
  require(tokens >= 0 && tokens <= kMaxTokens, "there are {} tokens, but a call takes 0 to {}",
          tokens, kMaxTokens);
}

void expect_apart(const NamedMatrix& output, std::initializer_list<NamedMatrix> others) {
  const Matrix& out = output.matrix;
  if (out.rows == 0) return;  // NumPy gives an empty array strides of 0.
  const int64_t down = std::abs(out.row_stride);
  const int64_t across = std::abs(out.column_stride);
  const bool by_rows =
      (across > 0 || out.columns <= 1) && (out.rows <= 1 || down > (out.columns - 1) * across);
  const bool by_columns = down > 0 && across > (out.rows - 1) * down;
  require(by_rows || by_columns, "{} has strides [{}, {}], so it overlaps itself", output.name,
          out.row_stride, out.column_stride);
  const Extent written = extent_of(out);
  for (const auto& [name, matrix] : others) {
    const Extent other = extent_of(matrix);
    require(written.end <= other.begin || other.end <= written.begin,
            "{} overlaps {}, but needs memory of its own", output.name, name);
  }
}

Matrix as_matrix(std::span<std::byte> bytes) {
  return Matrix::dense(bytes.data(), DType::u8, 1, std::ssize(bytes));
}

void validate_packed(const Engine& engine, const Matrix& packed) {
  expect("the packed weights", packed, engine.local_experts(),
         static_cast<int64_t>(engine.expert_bytes()), kByteTypes, engine.device());
  expect_contiguous("the packed weights", packed);
  require(reinterpret_cast<uintptr_t>(packed.data) % kAlignment == 0,
          "the packed weights are at {}, but must be aligned to {} bytes", packed.data, kAlignment);
}

void validate_shapes(const LayerSpec& spec, const ExpertWeights& weights, int expert) {
  require(spec.activation.gated() || !weights.gate.codes.present(),
          "expert {} has a gate matrix, but {} takes none", expert,
          to_string(spec.activation.kind));
  for_each_matrix(spec, weights, expert,
                  [&](const std::string& name, const Fp4Matrix& matrix, int rows, int columns) {
                    expect(name + " codes", matrix.codes, rows, columns / 2, kByteTypes);
                    expect(name + " scales", matrix.scales, rows, columns / block_size(spec.format),
                           kByteTypes);
                    require(std::isfinite(matrix.global_scale),
                            "{} global scale is {}, but must be finite", name, matrix.global_scale);
                    if (!matrix.bias.present()) return;
                    require(spec.has_bias, "{} has a bias, but the spec's has_bias is false", name);
                    expect(name + " bias", matrix.bias, 1, rows, kFloatTypes);
                  });
}

void validate_expert(const LayerSpec& spec, const ExpertWeights& weights, int expert,
                     Stream stream) {
  validate_shapes(spec, weights, expert);
  for_each_matrix(spec, weights, expert,
                  [&](const std::string& name, const Fp4Matrix& matrix, int rows, int /*columns*/) {
                    std::vector<Memory> keep;
                    const Matrix scales = on_host(matrix.scales, keep, stream);
                    for (int row = 0; row < rows; ++row) {
                      require(!has_nan(spec.format, scales, row), "{} has a NaN scale in row {}",
                              name, row);
                    }
                  });
}

}  // namespace moe4
