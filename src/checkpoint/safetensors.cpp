#include "checkpoint/safetensors.hpp"

#include <algorithm>

#include "checkpoint/settings.hpp"

namespace moe4 {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIndex = "model.safetensors.index.json";
constexpr std::string_view kSingleFile = "model.safetensors";

std::vector<int64_t> read_sizes(const Setting& list) {
  const Json& items = list.json();
  const auto is_size = [](const Json& item) {
    return item.is_number_unsigned() && item.get<int64_t>() >= 0;
  };
  if (!items.is_array() || items.size() > kMaxRank ||
      !std::all_of(items.begin(), items.end(), is_size)) {
    list.refuse(fmt::format("must be a list of at most {} sizes", kMaxRank));
  }
  return items.get<std::vector<int64_t>>();
}

Tensor read_entry(const MappedFile& file, uint64_t data_start, const std::string& name,
                  const Json& json) {
  const Setting entry(json, file.path(), name);
  const Setting range = entry["data_offsets"];
  const std::vector<int64_t> offsets = read_sizes(range);
  if (offsets.size() != 2 || offsets[0] > offsets[1]) range.refuse("must be a start and an end");
  Tensor tensor{std::string(entry["dtype"].text()), read_sizes(entry["shape"]),
                file.range(data_start + offsets[0], offsets[1] - offsets[0])};
  const int64_t size = stored_size(tensor, name, file.path());
  if (size >= 0 && size != std::ssize(tensor.bytes)) {
    range.refuse(fmt::format("the type and shape need {} bytes", size));
  }
  return tensor;
}

/// Judged by its spelling alone, because a Hugging Face cache links each file to a blob outside the
/// snapshot. It may not name a subfolder either, which could be such a link.
fs::path shard_path(const fs::path& folder, const Setting& entry) {
  std::string_view name = entry.text();
  if (name.starts_with("./")) name.remove_prefix(2);
  const auto is_unsafe = [](unsigned char symbol) { return symbol == '/' || symbol < ' '; };
  if (name.empty() || name == "." || name == ".." || std::ranges::any_of(name, is_unsafe)) {
    entry.refuse("a shard must be a file in the checkpoint's own folder");
  }
  return folder / name;
}

void read_index(const fs::path& folder, TensorStore& store) {
  const fs::path path = folder / kIndex;
  const Json index = read_json(path);
  const Setting map = Setting(index, path)["weight_map"];
  if (!map.json().is_object()) map.refuse("must map tensors to files");
  const Json* previous = nullptr;
  fs::path shard;
  for (const auto& [name, file] : map.json().get_ref<const Json::object_t&>()) {
    if (previous == nullptr || file != *previous) shard = shard_path(folder, map[name]);
    previous = &file;
    store.promise(name, shard);
  }
}

}  // namespace

TensorFile read_safetensors(const fs::path& path) {
  TensorFile result{MappedFile(path)};
  uint64_t size = 0;
  result.file.range(0, sizeof size).copy(reinterpret_cast<char*>(&size), sizeof size);
  if (size > kMaxHeaderBytes) {
    refuse(path, "is not a safetensors file, or has a header of {} bytes, where the limit is {}",
           size, kMaxHeaderBytes);
  }
  const Json header = parse_json(result.file.range(sizeof size, size), path);
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    result.tensors.emplace_hint(result.tensors.end(), name,
                                read_entry(result.file, sizeof size + size, name, entry));
  }
  return result;
}

bool has_safetensors(const fs::path& folder) {
  return is_listed(folder / kIndex) || !list_files(folder, ".safetensors").empty();
}

std::shared_ptr<const TensorStore> open_safetensors(const fs::path& folder) {
  auto store = std::make_shared<TensorStore>(folder);
  // As in transformers, the single file wins over an index.
  if (is_listed(folder / kSingleFile)) {
    store->add(read_safetensors(folder / kSingleFile));
  } else if (is_listed(folder / kIndex)) {
    read_index(folder, *store);
  } else {
    const std::vector<fs::path> files = list_files(folder, ".safetensors");
    if (files.empty()) store->miss(folder / kSingleFile);
    for (const fs::path& file : files) store->add(read_safetensors(file));
  }
  return store;
}

}  // namespace moe4
