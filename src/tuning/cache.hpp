// Tuned tactics on disk: one JSON file for each device, kernel version and problem.
#pragma once

#include <filesystem>

#include "backends/backend.hpp"
#include "moe4/tuning.hpp"

namespace moe4 {

/// Trouble with the file is never thrown: it is added to `warnings`.
class CacheEntry {
 public:
  CacheEntry(const Problem& problem, std::string_view backend, std::span<const Tactic> tactics);

  /// Equal for engines that may share their tuning, and for no others.
  [[nodiscard]] std::string identity() const { return file_.string() + key_; }

  /// Empty if there is no cache.
  [[nodiscard]] const std::filesystem::path& file() const { return file_; }

  /// Throws unless the engine can run each of the tactics at its size.
  void validate(const TunedTactics& tuned) const;

  TunedTactics read(std::vector<std::string>& warnings) const;

  /// Adds to the file and returns all that it then holds. Unless `replace`, a bucket that is there
  /// stays, so that ranks which tune at once end with the same tactics.
  TunedTactics merge(TunedTactics tuned, bool replace, std::vector<std::string>& warnings) const;

 private:
  [[nodiscard]] TunedTactics parse_file() const;
  void write_file(const TunedTactics& tuned) const;

  std::vector<Tactic> tactics_;
  std::string key_;
  std::filesystem::path file_;
};

}  // namespace moe4
