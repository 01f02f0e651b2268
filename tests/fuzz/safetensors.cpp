// An input is config.json, a zero byte, and either a whole file or only its JSON header.
#include <cstdint>

#include "harness.hpp"

void moe4::fuzz::run(std::string_view input) {
  write("config.json", next_part(input));
  const uint64_t size = input.size();
  const std::string length(reinterpret_cast<const char*>(&size), sizeof size);
  const std::string rest(input);
  write("model.safetensors", rest.starts_with('{') ? length + rest + filler() : rest);
  load(folder());
}
