// An input is config.json, hf_quant_config.json and the index, with zero bytes between.
#include "harness.hpp"

void moe4::fuzz::run(std::string_view input) {
  write("config.json", next_part(input));
  write("hf_quant_config.json", next_part(input));
  write("model.safetensors.index.json", input);
  load(folder());
}
