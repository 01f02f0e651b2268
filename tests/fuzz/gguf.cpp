// An input is the start of a GGUF file, or one time in eight all of it.
#include "harness.hpp"

void moe4::fuzz::run(std::string_view input) {
  constexpr std::string_view kName = "model-00001-of-00002.gguf";
  write(kName, input.size() % 8 == 7 ? std::string(input) : std::string(input) + filler());
  load(folder() / kName);
}
