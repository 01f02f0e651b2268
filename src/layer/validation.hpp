// Checks of the caller's tensors. Each throws an Error that names the argument and what it found.
#pragma once

#include <array>
#include <initializer_list>
#include <span>
#include <string_view>

#include "moe4/engine.hpp"

namespace moe4 {

inline constexpr std::array kByteTypes{DType::u8};
inline constexpr std::array kInt32Types{DType::i32};
inline constexpr std::array kFloat32Types{DType::f32};
inline constexpr std::array kIntegerTypes{DType::i32, DType::i64};
inline constexpr std::array kFloatTypes{DType::bf16, DType::f16, DType::f32, DType::f64};

/// The types that tokens may have on a device.
std::span<const DType> token_types(Device device);

/// Checks a matrix's shape and type.
void expect(std::string_view name, const Matrix& matrix, int64_t rows, int64_t columns,
            std::span<const DType> types);

/// Also checks that kernels on `device` can read it.
void expect(std::string_view name, const Matrix& matrix, int64_t rows, int64_t columns,
            std::span<const DType> types, Device device);

void expect_contiguous(std::string_view name, const Matrix& matrix);
void expect_token_count(int64_t tokens);

struct NamedMatrix {
  std::string_view name;
  const Matrix& matrix;
};

/// Checks that an output overlaps neither itself nor any of `others`.
void expect_apart(const NamedMatrix& output, std::initializer_list<NamedMatrix> others);

Matrix as_matrix(std::span<std::byte> bytes);

void validate_packed(const Engine& engine, const Matrix& packed);

/// Checks an expert's shapes and types, which reads none of its data.
void validate_shapes(const LayerSpec& spec, const ExpertWeights& weights, int expert);

/// Also checks that no scale is NaN.
void validate_expert(const LayerSpec& spec, const ExpertWeights& weights, int expert,
                     Stream stream);

}  // namespace moe4
