// The command's verbs. Each prints text as it goes, and returns the same facts for --json.
#pragma once

#include <fmt/format.h>

#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "layer/json.hpp"
#include "moe4/layer.hpp"

namespace moe4::cli {

using Json = nlohmann::ordered_json;

struct Arguments {
  bool json = false;
  std::string checkpoint;
  std::string model = "gpt-oss-20b";
  std::optional<int> layer;
  std::string device;  ///< Empty for the best one present.
  std::string assume;
  std::string activations = "bf16";
  LayerOptions options;
  std::vector<int64_t> tokens;
  std::string tactic;
  double terabytes_per_second = 0;
  double teraflops = 0;
  TuneOptions tuning;

  /// Prints a line, unless the output is JSON.
  template <class... Args>
  void say(fmt::format_string<Args...> line, Args&&... args) const {
    if (json) return;
    fmt::println(line, std::forward<Args>(args)...);
    std::fflush(stdout);
  }
};

// A result whose "ok" is false makes the command fail.
Json bench(const Arguments& arguments);
Json check(const Arguments& arguments);
Json doctor(const Arguments& arguments);
Json inspect(const Arguments& arguments);
Json tune(const Arguments& arguments);

}  // namespace moe4::cli
