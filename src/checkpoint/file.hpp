// Files from outside, which may be absent, cut short or made to hurt.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "fail.hpp"

namespace moe4 {

inline constexpr size_t kMaxHeaderBytes = size_t{128} << 20;  ///< Also of any JSON file.
inline constexpr size_t kMaxJsonValues = size_t{1} << 22;
inline constexpr int kMaxNesting = 32;
inline constexpr size_t kMaxTensors = size_t{1} << 20;
inline constexpr size_t kMaxRank = 8;
inline constexpr size_t kMaxShards = 4096;
inline constexpr int kMaxLayers = 1024;

/// The most of a file's text that an error repeats.
inline constexpr size_t kMaxQuoted = 200;

/// Shortens text from a file, and escapes what is not printable UTF-8.
std::string printable(std::string_view text);

/// Refuses a checkpoint, blaming `file`.
template <class... Args>
[[noreturn]] void refuse(const std::filesystem::path& file, fmt::format_string<Args...> message,
                         Args&&... args) {
  fail(ErrorKind::checkpoint, "{}: {}", file.string(),
       fmt::format(message, std::forward<Args>(args)...));
}

/// True for a dangling link too, so that it is reported and not passed over.
bool is_listed(const std::filesystem::path& path);

/// A whole regular file, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  /// Refuses an empty file and a Git LFS pointer.
  explicit MappedFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::string_view bytes() const { return {data_.get(), size_}; }

  /// Refuses the file as cut short unless it has the whole range.
  [[nodiscard]] std::string_view range(uint64_t offset, uint64_t count) const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const char> data_;
  size_t size_ = 0;
};

}  // namespace moe4
