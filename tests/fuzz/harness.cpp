#include "harness.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "moe4/checkpoint.hpp"
#include "moe4/error.hpp"

// AddressSanitizer sees the end of a heap block, but not the end of a mapped file.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names.
extern "C" void* __wrap_mmap(void* /*address*/, size_t size, int /*protection*/, int /*flags*/,
                             int descriptor, off_t offset) {
  void* copy = std::malloc(size);
  if (pread(descriptor, copy, size, offset) != static_cast<ssize_t>(size)) std::abort();
  return copy;
}

extern "C" int __wrap_munmap(void* address, size_t /*size*/) {
  std::free(address);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  moe4::fuzz::run({data, size});
  return 0;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace moe4::fuzz {
namespace {

void read_corners(const Matrix& matrix) {
  if (!matrix.present()) return;
  const volatile std::byte* first = matrix.at(0, 0);
  const volatile std::byte* last = matrix.at(matrix.rows - 1, matrix.columns - 1);
  [[maybe_unused]] const std::byte both = first[0] | last[size_of(matrix.dtype) - 1];
}

void read_layer(const LayerWeights& weights) {
  const LayerSpec& spec = weights.spec;
  validate(spec);
  for (int id = 0; id < spec.experts; ++id) {
    const ExpertWeights expert = weights.expert(id);
    if (expert.up.codes.rows != spec.intermediate || expert.down.codes.rows != spec.hidden ||
        expert.up.scales.columns * block_size(spec.format) != spec.hidden) {
      std::abort();
    }
    for (const Fp4Matrix& matrix : {expert.gate, expert.up, expert.down}) {
      std::ranges::for_each(std::array{matrix.codes, matrix.scales, matrix.bias}, read_corners);
    }
  }
  const RouterWeights& router = weights.router;
  std::ranges::for_each(
      std::array{router.weight, router.input_scale, router.logit_bias, router.selection_bias,
                 router.expert_scale, router.token_experts},
      read_corners);
}

void unless_refused(auto step) {
  try {
    step();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

const std::filesystem::path& folder() {
  static const std::filesystem::path kPath = [] {
    std::string name = std::filesystem::temp_directory_path() / "moe4-fuzz-XXXXXX";
    return std::filesystem::path(mkdtemp(name.data()));
  }();
  [[maybe_unused]] static const int kCleanup = std::atexit([] { remove_all(kPath); });
  return kPath;
}

void write(std::string_view name, std::string_view content) {
  remove(folder() / name);
  if (!content.empty()) std::ofstream(folder() / name, std::ios::binary) << content;
}

std::string_view next_part(std::string_view& input) {
  const std::string_view part = input.substr(0, input.find('\0'));
  input.remove_prefix(std::min(part.size() + 1, input.size()));
  return part;
}

std::string filler() { return std::string(size_t{1} << 16, '\x3c'); }

void load(const std::filesystem::path& path) {
  unless_refused([&] {
    const Checkpoint checkpoint(path);
    unless_refused([&] { validate(checkpoint.info().spec); });
    for (const int index : {0, 1}) unless_refused([&] { read_layer(checkpoint.layer(index)); });
  });
}

}  // namespace moe4::fuzz
