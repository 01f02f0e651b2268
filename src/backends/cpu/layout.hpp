// The packed layout, which serves every instruction set and batch size.
//
// A matrix is cut into panels of 64 rows. A vector's lanes are rows, so each output is summed in
// column order in a lane of its own, whatever the tile. A panel is read once, from start to end:
//
//   float factors[64]       each row's largest block scale, times the matrix's global scale
//   float biases[64]        if the spec has them
//   for each block of 32 or 16 columns:
//     uint8_t drops[64]     how far the block's scale is below the row's largest: see kDropShift
//     for each 8 columns:
//       uint32_t codes[64]  the even columns' codes in the low half, and the odd ones' above
//
// A panel of the first product holds 32 gate rows and then the same 32 up rows. An expert ends with
// a byte for each column of the down matrix, its influence: the norm of its codes, over the largest
// such norm in its block.
#pragma once

#include <cstddef>
#include <cstdint>

#include "moe4/weights.hpp"
#include "portable.hpp"

namespace moe4::cpu {

inline constexpr int kPanelRows = 64;
inline constexpr int kGroupColumns = 8;
inline constexpr int kGroupBytes = kPanelRows * sizeof(uint32_t);
inline constexpr int kColumnMultiple = 32;
inline constexpr float kFullInfluence = 255;

/// A block's scale, relative to its row's factor, has the BF16 bits of 1 less drop << kDropShift.
template <Format kFormat>
inline constexpr int kDropShift = kFormat == Format::mxfp4 ? 7 : 4;

constexpr int block_bytes(Format format) {
  return kPanelRows + block_size(format) / kGroupColumns * kGroupBytes;
}

/// The bytes of a panel's blocks for this many columns.
constexpr int bytes_of_columns(Format format, int columns) {
  return columns / block_size(format) * block_bytes(format);
}

struct PackedMatrix {
  size_t offset;      ///< Within the expert.
  int panel_outputs;  ///< The outputs that a panel gives: 32 where it holds gate and up.
  int panels;
  int columns;  ///< Padded with zeros.
  int header_bytes;
  size_t panel_bytes;

  PackedMatrix(const LayerSpec& spec, size_t offset, int outputs, bool gated, int inputs)
      : offset(offset),
        panel_outputs(gated ? kPanelRows / 2 : kPanelRows),
        panels(ceil_div(outputs, panel_outputs)),
        columns(round_up(inputs, kColumnMultiple)),
        header_bytes((spec.has_bias ? 2 : 1) * kPanelRows * int{sizeof(float)}),
        panel_bytes(header_bytes + bytes_of_columns(spec.format, columns)) {}

  [[nodiscard]] int outputs() const { return panels * panel_outputs; }
  [[nodiscard]] size_t end() const { return offset + panels * panel_bytes; }
};

struct PackedExpert {
  PackedMatrix gate_up;
  PackedMatrix down;

  explicit PackedExpert(const LayerSpec& spec)
      : gate_up(spec, 0, spec.intermediate, spec.activation.gated(), spec.hidden),
        down(spec, gate_up.end(), spec.hidden, false, spec.intermediate) {}

  [[nodiscard]] size_t influence_offset() const { return down.end(); }
  [[nodiscard]] size_t bytes() const { return down.end() + round_up(down.columns, kAlignment); }
};

void pack_expert(const LayerSpec& spec, const ExpertWeights& weights, std::byte* packed);

}  // namespace moe4::cpu
