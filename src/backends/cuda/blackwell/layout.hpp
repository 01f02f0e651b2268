// How the block-scaled tensor cores want their operands, and where an expert's and a call's are.
#pragma once

#include "backends/cuda/blackwell/gemm.hpp"
#include "backends/cuda/sorting.hpp"

namespace moe4::cuda::blackwell {

/// Block scales are stored in atoms of this many rows, each with this many blocks.
inline constexpr int kAtomRows = 128;
inline constexpr int kAtomBlocks = 4;

/// The rows of an FP4 operand. They are padded with zeros to whole atoms.
struct RowLayout {
  int columns;
  int padded_columns;
  int blocks;  ///< With the padding.

  RowLayout(Format format, int columns)
      : columns(columns),
        padded_columns(round_up(columns, kAtomBlocks * block_size(format))),
        blocks(padded_columns / block_size(format)) {}

  [[nodiscard]] MOE4_HOST_DEVICE int64_t code_offset(int64_t row) const {
    return row * (padded_columns / 2);
  }

  /// Atoms are in row-major order. Within one, rows 32 apart are neighbours.
  [[nodiscard]] MOE4_HOST_DEVICE int64_t scale_offset(int64_t row, int block) const {
    const int64_t atom = row / kAtomRows * (blocks / kAtomBlocks) + block / kAtomBlocks;
    const int64_t place = row % 32 * (kAtomRows / 32) + row % kAtomRows / 32;
    return (atom * kAtomRows + place) * kAtomBlocks + block % kAtomBlocks;
  }
};

struct GlobalScales {
  float gate;     ///< Of the gate's rows, where there are some.
  float weights;  ///< Of the other rows.
  float input;    ///< As calibrated_scale gives it.
};

/// One of an expert's two matrices. Offsets are bytes from the start of the expert.
struct WeightLayout {
  RowLayout row;
  int rows;
  int gate_rows;  ///< These come first.
  bool has_bias;
  int64_t global_scales;
  int64_t biases;  ///< A float for each row, if has_bias.
  int64_t codes;
  int64_t scales;
  int64_t end;

  WeightLayout(const LayerSpec& spec, int gate_rows, int other_rows, int columns, int64_t start);

  [[nodiscard]] MOE4_HOST_DEVICE const GlobalScales& scales_in(const std::byte* expert) const {
    return *reinterpret_cast<const GlobalScales*>(expert + global_scales);
  }
  [[nodiscard]] MOE4_HOST_DEVICE const float* biases_in(const std::byte* expert) const {
    return reinterpret_cast<const float*>(expert + biases);
  }
};

struct ExpertLayout {
  WeightLayout up;  ///< With the gate.
  WeightLayout down;

  explicit ExpertLayout(const LayerSpec& spec);

  [[nodiscard]] MOE4_HOST_DEVICE int64_t bytes() const { return down.end; }
};

/// A slot's part in one product.
struct alignas(16) SlotRow {
  int expert;  ///< Or Slots::kNone, and then the others mean nothing.
  int row;
  int scale_row;  ///< Differs from `row`, because each group's scales start a new atom.
  float global_scale;
};

/// The scratch of one of a call's two products.
struct ProductScratch {
  Groups groups;
  SlotRow* slot_rows;
  uint8_t* codes;
  uint8_t* scales;
  std::byte* sums;  ///< [sorted rows, the weights' rows], in the type that GroupedGemm gives.
};

/// Each tile of the sort is a group of the products, so experts with no tokens cost nothing.
struct CallScratch {
  static constexpr int kMaxGroupRows = 4096;

  int groups;  ///< The most that any routing gives.
  SortScratch sort;
  int* first_scale_rows;  ///< For each tile, at its first_row / kTokenGroup.
  ProductScratch up;
  ProductScratch down;
  std::byte* workspace;  ///< The products', which takes whatever follows.
  size_t bytes;          ///< Without the workspace.

  CallScratch(const Problem& problem, int64_t tokens, std::byte* buffer);
};

}  // namespace moe4::cuda::blackwell
