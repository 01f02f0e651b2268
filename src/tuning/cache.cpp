#include "tuning/cache.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <random>

#include "fail.hpp"
#include "layer/json.hpp"
#include "moe4/support.hpp"

namespace moe4 {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int kFileVersion = 1;
constexpr uintmax_t kMaxFileBytes = 1 << 18;
constexpr int kMaxNesting = 8;

fs::path cache_folder() {
  if (const char* chosen = std::getenv("MOE4_CACHE_DIR")) return chosen;
  for (const auto& [variable, rest] :
       {std::pair{"XDG_CACHE_HOME", "moe4"}, {"HOME", ".cache/moe4"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / rest;
  }
  return {};
}

std::string make_key(const Problem& problem, std::string_view backend,
                     std::span<const Tactic> tactics) {
  const DeviceInfo& device = problem.device;
  Json key{{"device", device.name},
           {"capability", device.capability},
           {"multiprocessors", device.multiprocessors},
           {"shared_memory", device.shared_memory},
           {"kernel_version", build_info().kernel_version},
           {"backend", backend},
           {"activations", to_string(problem.activations)},
           {"local_experts", problem.local_experts},
           {"spec", as_json(problem.spec)}};
  for (const Tactic& tactic : tactics) key["tactics"].push_back(tactic.name);
  return key.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// Makes other writers wait until it goes. Where locks do not work, writes are still atomic.
class FolderLock {
 public:
  explicit FolderLock(const fs::path& folder)
      : descriptor_(open((folder / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    flock(descriptor_, LOCK_EX);
  }
  ~FolderLock() {
    flock(descriptor_, LOCK_UN);  // Closing would not, if a fork has copied the descriptor.
    close(descriptor_);
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  int descriptor_;
};

}  // namespace

CacheEntry::CacheEntry(const Problem& problem, std::string_view backend,
                       std::span<const Tactic> tactics)
    : tactics_(tactics.begin(), tactics.end()),
      key_(make_key(problem, backend, tactics)),
      file_(cache_folder()) {
  if (!file_.empty())
    file_ /= fmt::format("{}-{:016x}.json", backend, std::hash<std::string>{}(key_));
}

void CacheEntry::validate(const TunedTactics& tuned) const {
  for (const auto& [tokens, name] : tuned) {
    const auto tactic = std::ranges::find(tactics_, name, &Tactic::name);
    require(tactic != tactics_.end() && tokens >= 1 && tokens <= tactic->max_tokens,
            "no tactic '{:.64}' serves {} tokens", name, tokens);
  }
}

TunedTactics CacheEntry::parse_file() const {
  require(fs::file_size(file_) <= kMaxFileBytes, "it is larger than {} bytes", kMaxFileBytes);
  std::ifstream stream(file_);
  require(stream.is_open(), "it cannot be opened");
  const Json json =
      Json::parse(stream, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
        require(depth <= kMaxNesting, "it is nested more than {} deep", kMaxNesting);
        return true;
      });
  require(json.at("version") == kFileVersion && json.at("key") == Json::parse(key_),
          "it is for another device, layer or version of moe4");
  TunedTactics tuned;
  for (const Json& bucket : json.at("buckets")) {
    require(bucket.at("tokens").is_number_integer(), "a token count is not an integer");
    tuned[bucket["tokens"].get<int64_t>()] = bucket.at("tactic").get<std::string>();
  }
  validate(tuned);
  return tuned;
}

TunedTactics CacheEntry::read(std::vector<std::string>& warnings) const {
  std::error_code unreachable;
  if (!fs::exists(file_, unreachable)) return {};
  try {
    return parse_file();
  } catch (const std::exception& error) {
    warnings.push_back(
        fmt::format("ignoring the tuning cache {}: {}", file_.string(), error.what()));
    return {};
  }
}

void CacheEntry::write_file(const TunedTactics& tuned) const {
  Json json{{"version", kFileVersion}, {"key", Json::parse(key_)}, {"buckets", Json::array()}};
  for (const auto& [tokens, name] : tuned) {
    json["buckets"].push_back({{"tokens", tokens}, {"tactic", name}});
  }
  const fs::path draft = fmt::format("{}.{:x}", file_.string(), std::random_device{}());
  std::ofstream stream(draft);
  stream << json.dump(1) << '\n';
  stream.close();
  if (stream.fail() || std::rename(draft.c_str(), file_.c_str()) != 0) {
    const int cause = errno;
    unlink(draft.c_str());
    throw std::system_error(cause, std::generic_category());
  }
}

TunedTactics CacheEntry::merge(TunedTactics tuned, bool replace,
                               std::vector<std::string>& warnings) const {
  if (file_.empty()) return tuned;
  try {
    fs::create_directories(file_.parent_path());
    const FolderLock lock(file_.parent_path());
    std::vector<std::string> told_on_loading;
    TunedTactics stored = read(told_on_loading);
    if (!replace) tuned.swap(stored);
    tuned.merge(stored);
    write_file(tuned);
  } catch (const std::system_error& error) {
    warnings.push_back(fmt::format("cannot write the tuning cache {}: {}", file_.string(),
                                   error.code().message()));
  }
  return tuned;
}

}  // namespace moe4
