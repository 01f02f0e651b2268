#include "backends/cpu/layout.hpp"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <span>
#include <vector>

#include "device/transfer.hpp"
#include "format/elements.hpp"

namespace moe4::cpu {
namespace {

/// An MXFP4 block this many octaves below its row's largest is packed as zeros, which keeps every
/// decoded weight a normal number.
constexpr int kMostOctaves = 96;
constexpr float kNvfp4Top = 512;

/// Reorders eight codes from 0 1 2 3 4 5 6 7 to 0 2 4 6 1 3 5 7.
uint32_t unzip_codes(uint32_t codes) {
  uint32_t swapped = (codes ^ codes >> 4) & 0x00F000F0;
  codes ^= swapped | swapped << 4;
  swapped = (codes ^ codes >> 8) & 0x0000FF00;
  return codes ^ (swapped | swapped << 8);
}

/// A drop cannot express a scale that is negative or zero, so the codes take those over.
struct PackedScale {
  uint8_t drop = 0;
  uint32_t keep = 0;
  uint32_t flip = 0;
};

PackedScale pack_e8m0(uint8_t bits, int top) {
  const int drop = top - bits;
  if (drop < 0 || drop > kMostOctaves) return {};
  return {static_cast<uint8_t>(drop), ~0U};
}

PackedScale pack_e4m3(uint8_t bits) {
  const float scale = decode_e4m3(bits);
  if (scale == 0) return {};
  const uint32_t below = bits_as<uint32_t>(kNvfp4Top) - bits_as<uint32_t>(std::abs(scale));
  return {static_cast<uint8_t>(below >> (16 + kDropShift<Format::nvfp4>)), ~0U,
          scale < 0 ? 0x88888888 : 0};
}

/// Fills a panel row by row.
template <Format kFormat>
class RowPacker {
 public:
  RowPacker(const Fp4Matrix& matrix)
      : matrix_(matrix), codes_(matrix.codes.columns / 4), scales_(matrix.scales.columns) {}

  void pack(int row, std::byte* panel, int header_bytes, int lane) {
    copy_dense(codes_.data(), matrix_.codes.slice_rows(row, 1));
    copy_dense(scales_.data(), matrix_.scales.slice_rows(row, 1));
    const int top = kFormat == Format::mxfp4 ? largest_used_scale() : 0;
    auto* header = reinterpret_cast<float*>(panel);
    header[lane] = matrix_.global_scale * (kFormat == Format::mxfp4 ? decode_e8m0(top) : kNvfp4Top);
    if (matrix_.bias.present()) header[kPanelRows + lane] = load_float(matrix_.bias, 0, row);

    std::byte* block = panel + header_bytes;
    const uint32_t* codes = codes_.data();
    for (const uint8_t bits : scales_) {
      const PackedScale scale = kFormat == Format::mxfp4 ? pack_e8m0(bits, top) : pack_e4m3(bits);
      block[lane] = std::byte{scale.drop};
      auto* groups = reinterpret_cast<uint32_t*>(block + kPanelRows) + lane;
      for (int64_t group = 0; group < kGroups; ++group) {
        groups[group * kPanelRows] = (unzip_codes(*codes++) & scale.keep) ^ scale.flip;
      }
      block += block_bytes(kFormat);
    }
  }

 private:
  static constexpr int kGroups = block_size(kFormat) / kGroupColumns;

  /// A block of zeros may have any scale.
  [[nodiscard]] int largest_used_scale() const {
    uint8_t top = 0;
    for (size_t block = 0; block < scales_.size(); ++block) {
      uint32_t any = 0;
      for (int group = 0; group < kGroups; ++group) any |= codes_[block * kGroups + group];
      if ((any & 0x77777777) != 0) top = std::max(top, scales_[block]);
    }
    return top;
  }

  const Fp4Matrix& matrix_;
  std::vector<uint32_t> codes_;
  std::vector<uint8_t> scales_;
};

/// Each panel takes an equal run of rows from each of the parts.
template <Format kFormat>
void pack_matrix(const PackedMatrix& layout, std::vector<RowPacker<kFormat>> parts, int rows,
                 std::byte* expert) {
  for (int index = 0; index < layout.panels; ++index) {
    std::byte* panel = expert + layout.offset + index * layout.panel_bytes;
    std::fill_n(panel, layout.panel_bytes, std::byte{0});
    const int first = index * layout.panel_outputs;
    for (int part = 0; part < std::ssize(parts); ++part) {
      for (int i = 0; i < std::min(layout.panel_outputs, rows - first); ++i) {
        parts[part].pack(first + i, panel, layout.header_bytes, part * layout.panel_outputs + i);
      }
    }
  }
}

/// Goes by a sample of the rows.
void pack_influence(const Matrix& codes, int block, std::span<std::byte> influence) {
  constexpr int kSampleRows = 64;
  std::array<float, 16> square_of;
  for (size_t code = 0; code < square_of.size(); ++code)
    square_of[code] = decode_e2m1(code) * decode_e2m1(code);
  std::vector<float> squares(influence.size());
  for (int64_t row = 0; row < codes.rows; row += ceil_div(codes.rows, kSampleRows)) {
    for (int64_t byte = 0; byte < codes.columns; ++byte) {
      const auto pair = read_element<uint8_t>(codes, row, byte);
      squares[2 * byte] += square_of[pair & 0xF];
      squares[2 * byte + 1] += square_of[pair >> 4];
    }
  }
  for (size_t first = 0; first < squares.size(); first += block) {
    const float largest =
        std::max(std::ranges::max(std::span(squares).subspan(first, block)), FLT_MIN);
    for (size_t column = first; column < first + block; ++column) {
      influence[column] =
          static_cast<std::byte>(kFullInfluence * std::sqrt(squares[column] / largest));
    }
  }
}

template <Format kFormat>
void pack_matrices(const LayerSpec& spec, const ExpertWeights& weights, std::byte* packed) {
  using Parts = std::vector<RowPacker<kFormat>>;
  const PackedExpert layout(spec);
  pack_matrix(layout.gate_up,
              spec.activation.gated() ? Parts{weights.gate, weights.up} : Parts{weights.up},
              spec.intermediate, packed);
  pack_matrix(layout.down, Parts{weights.down}, spec.hidden, packed);
  pack_influence(weights.down.codes, block_size(kFormat),
                 {packed + layout.influence_offset(), packed + layout.bytes()});
}

}  // namespace

void pack_expert(const LayerSpec& spec, const ExpertWeights& weights, std::byte* packed) {
  if (spec.format == Format::mxfp4) {
    pack_matrices<Format::mxfp4>(spec, weights, packed);
  } else {
    pack_matrices<Format::nvfp4>(spec, weights, packed);
  }
}

}  // namespace moe4::cpu
