#include "checkpoint/gguf.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "checkpoint/owner.hpp"
#include "portable.hpp"

namespace moe4 {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxKeys = 4096;

/// ggml's names for its types, by number. Retired numbers are blank.
constexpr auto kGgmlTypes = std::to_array<std::string_view>(
    {"F32",     "F16",   "Q4_0",   "Q4_1",  "",      "",       "Q5_0", "Q5_1",    "Q8_0",
     "Q8_1",    "Q2_K",  "Q3_K",   "Q4_K",  "Q5_K",  "Q6_K",   "Q8_K", "IQ2_XXS", "IQ2_XS",
     "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8",   "I16",     "I32",
     "I64",     "F64",   "IQ1_M",  "BF16",  "",      "",       "",     "TQ1_0",   "TQ2_0",
     "",        "",      "",       "MXFP4", "NVFP4"});

enum class ValueType : uint32_t {
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  f32,
  boolean,
  string,
  array,
  u64,
  i64,
  f64
};

/// Reads a file's header from start to end.
class HeaderReader {
 public:
  explicit HeaderReader(const fs::path& path) : file_(path) {}

  /// Fills `metadata`, and returns the tensors.
  TensorFile read(Json& metadata) {
    if (!file_.bytes().starts_with("GGUF")) {
      refuse(file_.path(), "is not a GGUF file; for safetensors, give the folder with config.json");
    }
    take(4);
    const auto version = next<uint32_t>();
    if (version != 2 && version != 3) {
      refuse(file_.path(), "has GGUF version {}, but moe4 reads 2 and 3, little-endian", version);
    }
    const uint64_t tensors = at_most(next<uint64_t>(), kMaxTensors, "tensors");
    metadata = Json::object();
    for (uint64_t keys = at_most(next<uint64_t>(), kMaxKeys, "keys"); keys > 0; --keys) {
      const std::string key(string());
      metadata[key] = value(next<ValueType>(), 0);
    }
    const Setting alignment = Setting(metadata, file_.path())["general.alignment"];
    if (!std::has_single_bit(static_cast<unsigned>(alignment.count(32)))) {
      alignment.refuse("must be a power of two");
    }
    return read_tensors(tensors, alignment.count(32));
  }

 private:
  uint64_t at_most(uint64_t count, uint64_t limit, std::string_view what) const {
    if (count > limit) refuse(file_.path(), "has {} {}, but the limit is {}", count, what, limit);
    return count;
  }

  std::string_view take(uint64_t count) {
    const std::string_view bytes = file_.range(position_, count);
    position_ = at_most(position_ + count, kMaxHeaderBytes, "or more bytes of header");
    return bytes;
  }

  template <class T>
  T next() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string_view string() { return take(next<uint64_t>()); }

  Json value(ValueType type, int depth) {  // NOLINT(misc-no-recursion): to kMaxNesting.
    switch (type) {
      case ValueType::u8:
        return next<uint8_t>();
      case ValueType::i8:
        return next<int8_t>();
      case ValueType::u16:
        return next<uint16_t>();
      case ValueType::i16:
        return next<int16_t>();
      case ValueType::u32:
        return next<uint32_t>();
      case ValueType::i32:
        return next<int32_t>();
      case ValueType::u64:
        return next<uint64_t>();
      case ValueType::i64:
        return next<int64_t>();
      case ValueType::f32:
        return next<float>();
      case ValueType::f64:
        return next<double>();
      case ValueType::boolean:
        return next<uint8_t>() != 0;
      case ValueType::array:
        return list(depth + 1);
      case ValueType::string: {
        const std::string_view text = string();
        return depth == 0 ? Json(text) : Json();  // Spares copying a whole vocabulary.
      }
    }
    refuse(file_.path(), "has a value of unknown type {}", static_cast<uint32_t>(type));
  }

  Json list(int depth) {  // NOLINT(misc-no-recursion)
    at_most(depth, kMaxNesting, "levels of nested lists");
    const auto type = next<ValueType>();
    const uint64_t count = at_most(next<uint64_t>(), kMaxJsonValues, "items in a list");
    const bool keep = count <= kMaxLayers && type != ValueType::string && depth == 1;
    Json items;
    for (uint64_t i = 0; i < count; ++i) {
      Json item = value(type, depth);
      if (keep) items.push_back(std::move(item));
    }
    return items;
  }

  TensorFile read_tensors(uint64_t count, int alignment) {
    TensorFile result{file_};
    std::vector<std::pair<decltype(result.tensors)::iterator, uint64_t>> offsets;
    for (; count > 0; --count) {
      const auto [entry, fresh] = result.tensors.try_emplace(std::string(string()));
      if (!fresh) refuse(file_.path(), "has tensor {:?} twice", entry->first);
      Tensor& tensor = entry->second;
      tensor.shape.resize(at_most(next<uint32_t>(), kMaxRank, "dimensions in a tensor"));
      std::generate(tensor.shape.rbegin(), tensor.shape.rend(), [&] { return next<int64_t>(); });
      const auto type = next<uint32_t>();
      if (type < kGgmlTypes.size()) tensor.type = kGgmlTypes[type];
      if (tensor.type.empty()) tensor.type = fmt::format("ggml type {}", type);
      offsets.emplace_back(entry, at_most(next<uint64_t>(), INT64_MAX, "as a tensor's offset"));
    }
    for (const auto& [entry, offset] : offsets) {
      const int64_t size = stored_size(entry->second, entry->first, file_.path());
      entry->second.bytes =
          file_.range(round_up(position_, alignment) + offset, std::max<int64_t>(size, 0));
    }
    return result;
  }

  MappedFile file_;
  uint64_t position_ = 0;
};

/// Parts are named like "model-00002-of-00003.gguf". Any other path is returned as it is.
fs::path part_path(const fs::path& any_part, int number) {
  constexpr std::string_view kPattern = "-00000-of-00000.gguf";
  std::string path = any_part.string();
  const auto fits = [](char wanted, char found) {
    return wanted == '0' ? found >= '0' && found <= '9' : found == wanted;
  };
  if (path.size() < kPattern.size() ||
      !std::equal(kPattern.rbegin(), kPattern.rend(), path.rbegin(), fits)) {
    return any_part;
  }
  return path.replace(path.size() - kPattern.size() + 1, 5, fmt::format("{:05}", number));
}

/// Byte j of a ggml block holds values j and j + kSize / 2.
template <size_t kSize>
void pair_neighbours(const uint8_t* from, uint8_t* to) {
  // Little-endian words of four pairs of bytes. Each pair gives one byte of each half.
  for (size_t word = 0; word < kSize / 16; ++word) {
    uint64_t pairs = 0;
    std::memcpy(&pairs, from + word * 8, 8);
    for (size_t half = 0; half < 2; ++half) {
      uint64_t bits = pairs >> (4 * half) & 0x0F0F0F0F0F0F0F0F;
      bits = (bits | bits >> 4) & 0x00FF00FF00FF00FF;
      bits = (bits | bits >> 8) & 0x0000FFFF0000FFFF;
      const auto codes = static_cast<uint32_t>(bits | bits >> 16);
      std::memcpy(to + half * kSize / 4 + word * 4, &codes, 4);
    }
  }
}

/// ggml ignores the sign of an NVFP4 scale, and reads E4M3's NaN as zero.
uint8_t standard_nvfp4_scale(uint8_t bits) { return bits == 0x7F ? 0 : bits & 0x7F; }

/// A ggml block is kGroup scales, and then the codes of each.
template <Format kFormat, int kGroup>
void unpack(Fp4Matrix& matrix, std::shared_ptr<const void>& owner) {
  constexpr int kCodeBytes = block_size(kFormat) / 2;
  const int64_t rows = matrix.codes.rows;
  const int64_t blocks = matrix.codes.columns / (kCodeBytes + 1);
  uint8_t* codes = add_buffer<uint8_t>(owner, rows * matrix.codes.columns);
  uint8_t* scales = codes + rows * blocks * kCodeBytes;
  const Matrix source = matrix.codes;
  matrix.codes = Matrix::dense(codes, DType::u8, rows, blocks * kCodeBytes);
  matrix.scales = Matrix::dense(scales, DType::u8, rows, blocks);
  for (int64_t row = 0; row < rows; ++row) {
    const auto* from = reinterpret_cast<const uint8_t*>(source.at(row, 0));
    for (int64_t block = 0; block < blocks; block += kGroup) {
      for (int i = 0; i < kGroup; ++i, ++from) {
        *scales++ = kFormat == Format::mxfp4 ? *from : standard_nvfp4_scale(*from);
      }
      for (int i = 0; i < kGroup; ++i, from += kCodeBytes, codes += kCodeBytes) {
        pair_neighbours<block_size(kFormat)>(from, codes);
      }
    }
  }
}

}  // namespace

Gguf open_gguf(const fs::path& path) {
  const fs::path first = part_path(path, 1);
  auto store = std::make_shared<TensorStore>(first);
  Json metadata;
  store->add(HeaderReader(first).read(metadata));
  const Setting parts = Setting(metadata, first)["split.count"];
  if (parts.count(1) > static_cast<int>(kMaxShards) ||
      (parts.count(1) > 1 && part_path(first, 2) == first)) {
    parts.refuse(
        fmt::format("at most {} parts must be named like model-00001-of-00002.gguf", kMaxShards));
  }
  for (int number = 2; number <= parts.count(1); ++number) {
    const fs::path part = part_path(first, number);
    Json unused;
    if (is_listed(part)) {
      store->add(HeaderReader(part).read(unused));
    } else {
      store->miss(part);
    }
  }
  return {std::move(metadata), store};
}

fs::path find_gguf(const fs::path& folder) {
  std::vector<std::string> models;
  for (const fs::path& file : list_files(folder, ".gguf")) {
    const std::string name = part_path(file.filename(), 1);
    const bool vision_tower = name.starts_with("mmproj");
    if (!vision_tower && (models.empty() || models.back() != name)) models.push_back(name);
  }
  if (models.size() > 1) refuse(folder, "has several GGUF models; give one of {}", models);
  return models.empty() ? fs::path() : folder / models.front();
}

ExpertWeights unpack_ggml(Format format, ExpertWeights blocks) {
  const auto convert =
      format == Format::mxfp4 ? unpack<Format::mxfp4, 1> : unpack<Format::nvfp4, 4>;
  for (Fp4Matrix* matrix : {&blocks.gate, &blocks.up, &blocks.down}) {
    if (matrix->codes.present()) convert(*matrix, blocks.owner);
  }
  return blocks;
}

}  // namespace moe4
