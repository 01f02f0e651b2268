// An input is a tuning cache's file, with "@" for the key that a good file has.
#include <array>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "harness.hpp"
#include "moe4/models.hpp"
#include "moe4/support.hpp"
#include "tuning/cache.hpp"

namespace moe4 {

/// The real one would bring in the backends.
BuildInfo build_info() { return {}; }

void fuzz::run(std::string_view input) {
  static const CacheEntry kEntry = [] {
    setenv("MOE4_CACHE_DIR", folder().c_str(), 1);
    const std::array tactics{Tactic{.name = "few", .max_tokens = 16}, Tactic{.name = "many"}};
    return CacheEntry(Problem{.spec = model_spec("gpt-oss-20b")}, "cpu", tactics);
  }();
  std::vector<std::string> warnings;
  static const std::string kKey = [&] {
    kEntry.merge({}, true, warnings);
    return nlohmann::json::parse(std::ifstream(kEntry.file()))["key"].dump();
  }();

  std::string text(input);
  if (const size_t at = text.find('@'); at != std::string::npos) text.replace(at, 1, kKey);
  write(kEntry.file().filename().native(), text);
  kEntry.validate(kEntry.read(warnings));

  // Whatever was there, tuning leaves a file that reads back cleanly.
  const TunedTactics merged = kEntry.merge({{4, "few"}}, false, warnings);
  warnings.clear();
  if (kEntry.read(warnings) != merged || !warnings.empty()) std::abort();
}

}  // namespace moe4
