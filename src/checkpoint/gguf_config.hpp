#pragma once

#include "checkpoint/gguf.hpp"

namespace moe4 {

/// Restates a GGUF model's metadata as a Hugging Face configuration, with llama.cpp's defaults.
Json gguf_config(const Gguf& gguf);

}  // namespace moe4
