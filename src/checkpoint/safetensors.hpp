// The safetensors container: one file, or a folder of shards.
#pragma once

#include "checkpoint/tensors.hpp"

namespace moe4 {

TensorFile read_safetensors(const std::filesystem::path& path);

/// True if the folder has safetensors files, or an index of them.
bool has_safetensors(const std::filesystem::path& folder);

/// With an index, this opens no shard.
std::shared_ptr<const TensorStore> open_safetensors(const std::filesystem::path& folder);

}  // namespace moe4
