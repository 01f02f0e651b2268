#include "checkpoint/tensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "checkpoint/safetensors.hpp"

namespace moe4 {
namespace {

constexpr auto kTypes = std::to_array<TensorType>({
    {"U8", DType::u8},
    {"I8", DType::u8},
    {"F8_E4M3", DType::u8},
    {"F8_E8M0", DType::u8},
    {"I32", DType::i32},
    {"I64", DType::i64},
    {"F16", DType::f16},
    {"BF16", DType::bf16},
    {"F32", DType::f32},
    {"F64", DType::f64},
    {"MXFP4", DType::u8, 32, 17},
    {"NVFP4", DType::u8, 64, 36},
});

}  // namespace

const TensorType* find_type(std::string_view name) {
  const auto* const found = std::ranges::find(kTypes, name, &TensorType::name);
  return found == kTypes.end() ? nullptr : found;
}

int64_t stored_size(const Tensor& tensor, std::string_view name,
                    const std::filesystem::path& file) {
  const TensorType* type = find_type(tensor.type);
  if (type == nullptr) return -1;
  int64_t size = type->block_bytes;
  bool possible = (tensor.shape.empty() ? 1 : tensor.shape.back()) % type->block_values == 0;
  for (const int64_t extent : tensor.shape) {
    possible = possible && extent >= 0 && !__builtin_mul_overflow(size, extent, &size);
  }
  if (!possible) FoundTensor{name, tensor, file}.refuse("no such tensor can exist");
  return size / type->block_values;
}

void FoundTensor::refuse(std::string_view reason) const {
  moe4::refuse(file, R"(tensor "{}" is {} {}, but {})", printable(name), printable(tensor.type),
               tensor.shape, reason);
}

void TensorStore::place(const std::string& name, Files::iterator file) {
  const auto home = homes_.emplace_hint(homes_.end(), name, file)->second;
  if (home != file) refuse(file->first, "has tensor {:?}, and so does {}", name, home->first);
  if (homes_.size() > kMaxTensors || files_.size() > kMaxShards) {
    refuse(origin_, "has more than the limit of {} tensors in {} files", kMaxTensors, kMaxShards);
  }
}

void TensorStore::add(TensorFile file) {
  const auto home = files_.try_emplace(file.file.path().native()).first;
  home->second = std::make_unique<TensorFile>(std::move(file));
  for (const auto& entry : home->second->tensors) place(entry.first, home);
}

void TensorStore::promise(const std::string& name, const std::filesystem::path& file) {
  place(name, files_.try_emplace(file.native()).first);
}

bool TensorStore::has_under(std::string_view prefix) const {
  const auto next = homes_.lower_bound(prefix);
  return next != homes_.end() && next->first.starts_with(prefix);
}

std::vector<std::string_view> TensorStore::names_under(std::string_view prefix) const {
  std::vector<std::string_view> names;
  for (auto next = homes_.lower_bound(prefix);
       next != homes_.end() && next->first.starts_with(prefix); ++next) {
    names.emplace_back(next->first);
  }
  return names;
}

FoundTensor TensorStore::get(std::string_view name) const {
  const auto home = homes_.find(name);
  if (home == homes_.end()) refuse_missing(fmt::format("tensor {:?}", name));
  const std::lock_guard lock(opening_);
  auto& [path, file] = *home->second;
  if (!file) file = std::make_unique<TensorFile>(read_safetensors(path));
  const auto found = file->tensors.find(name);
  if (found == file->tensors.end()) {
    refuse(path, "has no tensor {:?}, though the index says so", name);
  }
  return {found->first, found->second, file->file.path()};
}

void TensorStore::refuse_missing(std::string_view what) const {
  if (!absent_file_.empty()) refuse(absent_file_, "is missing, and no other file has {}", what);
  refuse(origin_, "has no {}", what);
}

std::vector<std::filesystem::path> list_files(const std::filesystem::path& folder,
                                              std::string_view extension) {
  std::error_code error;
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    // macOS leaves a hidden "._name" beside each file that it copies.
    const bool hidden = entry.path().filename().native().starts_with('.');
    if (!hidden && entry.path().extension() == extension) files.push_back(entry.path());
  }
  if (error) refuse(folder, "cannot be read: {}", error.message());
  std::ranges::sort(files);
  return files;
}

}  // namespace moe4
