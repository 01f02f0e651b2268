#pragma once
#include <cstdlib>
namespace moe4::cuda {
inline int knob(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : fallback;
}
}  // namespace moe4::cuda
