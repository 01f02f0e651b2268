#include "device/processors.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cstdlib>
#include <fstream>

#include "fail.hpp"

namespace moe4 {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxThreads = 1024;

/// Reads either version of control groups. "max" and -1 mean no quota.
int quota_in(const fs::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  if (quota <= 0 || period <= 0) return INT_MAX;
  // A thread too many has all of them stopped for the rest of each period.
  return static_cast<int>(std::clamp<int64_t>(quota / period, 1, INT_MAX));
}

/// The number that a text starts with, or 0.
int leading_number(std::string_view text) {
  int number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

}  // namespace

int cpu_quota(const fs::path& root) {
  int quota = INT_MAX;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // Each is id:controllers:/path.
    const size_t start = line.find(':') + 1;
    const size_t end = line.find(":/", start);
    if (end == std::string::npos) continue;
    fs::path group = root / "sys/fs/cgroup" / line.substr(start, end - start);
    quota = std::min(quota, quota_in(group));
    for (const fs::path& part : fs::path(line.substr(end + 2))) {
      quota = std::min(quota, quota_in(group /= part));
    }
  }
  return quota;
}

int cpu_threads() {
  if (const char* text = std::getenv("MOE4_NUM_THREADS"); text != nullptr && *text != '\0') {
    const int threads = leading_number(text);
    require(threads >= 1 && threads <= kMaxThreads && std::to_string(threads) == text,
            "MOE4_NUM_THREADS is '{}', but must be from 1 to {}", text, kMaxThreads);
    return threads;
  }
  std::array<cpu_set_t, 8> mask{};
  sched_getaffinity(0, sizeof mask, mask.data());
  const int usable = std::clamp(CPU_COUNT_S(sizeof mask, mask.data()), 1, cpu_quota("/"));
  const char* shared = std::getenv("OMP_NUM_THREADS");
  const int wanted = shared != nullptr ? leading_number(shared) : 0;
  return wanted > 0 ? std::min(wanted, usable) : usable;
}

}  // namespace moe4
