// A checkpoint's tensors by name, whatever container they are in.
#pragma once

#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/file.hpp"
#include "moe4/matrix.hpp"

namespace moe4 {

struct Tensor {
  std::string type;            ///< As safetensors spells it, or else as ggml does.
  std::vector<int64_t> shape;  ///< Outermost first.
  std::string_view bytes;      ///< Exactly as many as stored_size gives, if it knows the type.
};

/// A type that moe4 reads.
struct TensorType {
  std::string_view name;
  DType view;  ///< The type of a Matrix of it.
  int block_values = 1;
  int block_bytes = static_cast<int>(size_of(view));
};

/// Null for any other type.
const TensorType* find_type(std::string_view name);

/// The size that a tensor's type and shape imply, or -1 if moe4 does not read the type.
int64_t stored_size(const Tensor& tensor, std::string_view name, const std::filesystem::path& file);

struct TensorFile {
  MappedFile file;
  std::map<std::string, Tensor, std::less<>> tensors;
};

/// A tensor and where it came from. Valid while its store is.
struct FoundTensor {
  std::string_view name;
  const Tensor& tensor;
  const std::filesystem::path& file;

  /// Throws "file: name is TYPE [shape], but `reason`".
  [[noreturn]] void refuse(std::string_view reason) const;
};

/// Several threads may read a store once it is filled.
class TensorStore {
 public:
  /// `origin` is blamed for a missing tensor.
  explicit TensorStore(std::filesystem::path origin) : origin_(std::move(origin)) {}

  void add(TensorFile file);
  /// Records that a tensor is in a safetensors file, which is opened when first needed.
  void promise(const std::string& name, const std::filesystem::path& file);
  /// Records a file that should exist and does not, as the likely home of a missing tensor.
  void miss(const std::filesystem::path& file) { absent_file_ = file; }

  [[nodiscard]] bool has(std::string_view name) const { return homes_.contains(name); }
  [[nodiscard]] bool has_under(std::string_view prefix) const;
  [[nodiscard]] std::vector<std::string_view> names_under(std::string_view prefix) const;
  [[nodiscard]] FoundTensor get(std::string_view name) const;

  [[nodiscard]] const std::filesystem::path& origin() const { return origin_; }
  [[noreturn]] void refuse_missing(std::string_view what) const;

 private:
  /// Each file by its path, and null until it is opened.
  using Files = std::map<std::string, std::unique_ptr<const TensorFile>>;

  void place(const std::string& name, Files::iterator file);

  std::filesystem::path origin_;
  std::filesystem::path absent_file_;
  std::map<std::string, Files::iterator, std::less<>> homes_;
  mutable std::mutex opening_;
  Files files_;
};

/// The folder's visible files with this extension, in order.
std::vector<std::filesystem::path> list_files(const std::filesystem::path& folder,
                                              std::string_view extension);

}  // namespace moe4
