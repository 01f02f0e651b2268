#include "checkpoint/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace moe4 {

std::string printable(std::string_view text) {
  const std::string quoted = fmt::format("{:?}", text.substr(0, kMaxQuoted));
  return quoted.substr(1, quoted.size() - 2);
}

bool is_listed(const std::filesystem::path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored));
}

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  size_ = file_size(path_, error);  // Fails for a pipe or a device, on which open could block.
  if (error) refuse(path_, "cannot be read: {}", error.message());
  if (size_ == 0) refuse(path_, "is empty; download it again");

  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  void* address =
      descriptor < 0 ? MAP_FAILED : mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  error.assign(errno, std::generic_category());
  if (descriptor >= 0) close(descriptor);
  if (address == MAP_FAILED) refuse(path_, "cannot be read: {}", error.message());
  data_ = {static_cast<const char*>(address),
           [address, size = size_](const char* /*data*/) { munmap(address, size); }};

  if (bytes().starts_with("version https://git-lfs")) {
    refuse(path_, "is a Git LFS pointer of {} bytes, not the file itself; run `git lfs pull`",
           size_);
  }
}

std::string_view MappedFile::range(uint64_t offset, uint64_t count) const {
  if (offset > size_ || count > size_ - offset) {
    refuse(path_, "is cut short: it has {} bytes, but describes {} at offset {}; download it again",
           size_, count, offset);
  }
  return bytes().substr(offset, count);
}

}  // namespace moe4
