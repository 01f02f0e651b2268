// JSON from outside, and typed access to it with errors that name the file and the key.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

namespace moe4 {

using Json = nlohmann::json;

/// Parses an object within the limits of file.hpp. Takes Infinity and NaN, as Python writes them.
Json parse_json(std::string_view text, const std::filesystem::path& file);
Json read_json(const std::filesystem::path& file);

/// A view of one value in a configuration. A null value counts as absent.
class Setting {
 public:
  Setting(const Json& value, const std::filesystem::path& file, std::string key = {})
      : value_(&value), file_(&file), key_(std::move(key)) {}

  explicit operator bool() const { return !value_->is_null(); }
  [[nodiscard]] const Json& json() const { return *value_; }
  [[nodiscard]] const std::filesystem::path& file() const { return *file_; }

  [[nodiscard]] Setting operator[](std::string_view key) const;
  /// One setting that goes by several names. Refuses them if they disagree.
  [[nodiscard]] Setting any_of(std::initializer_list<std::string_view> keys) const;
  /// This setting if it is present, or else `other`.
  [[nodiscard]] Setting or_else(const Setting& other) const { return *this ? *this : other; }
  /// The items of a list of at most kMaxLayers.
  [[nodiscard]] std::vector<Setting> items() const;

  // Each refuses a value of another type, and an absent one unless it has a fallback.
  [[nodiscard]] int count(std::optional<int> fallback = {}) const;
  [[nodiscard]] float number(float fallback) const;
  [[nodiscard]] bool flag(bool fallback) const;
  [[nodiscard]] std::string_view text(std::string_view fallback = {}) const;

  /// Throws "file: key is value, but `reason`".
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  const Json* value_;
  const std::filesystem::path* file_;
  std::string key_;
};

}  // namespace moe4
