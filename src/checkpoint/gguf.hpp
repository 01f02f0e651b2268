// The GGUF container, and ggml's FP4 blocks.
#pragma once

#include "checkpoint/settings.hpp"
#include "checkpoint/tensors.hpp"
#include "moe4/weights.hpp"

namespace moe4 {

struct Gguf {
  Json metadata;  ///< Lists of strings, and lists longer than kMaxLayers, are null.
  std::shared_ptr<const TensorStore> tensors;
};

/// Given any part of a split model, opens all the parts that exist. The first is needed.
Gguf open_gguf(const std::filesystem::path& path);

/// The only model among a folder's GGUF files; empty if it has none.
std::filesystem::path find_gguf(const std::filesystem::path& folder);

/// Copies an expert whose `codes` hold ggml's blocks, scales and all, into the usual layout.
ExpertWeights unpack_ggml(Format format, ExpertWeights blocks);

}  // namespace moe4
