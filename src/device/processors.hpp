#pragma once

#include <filesystem>

namespace moe4 {

/// How many threads the CPU's kernels use: MOE4_NUM_THREADS if it is set, or else as many as the
/// affinity mask, the container's quota and OMP_NUM_THREADS allow.
int cpu_threads();

/// The tightest CPU quota of the process's control groups, in whole CPUs; INT_MAX if there is none.
/// `root` is where /proc and /sys are.
int cpu_quota(const std::filesystem::path& root);

}  // namespace moe4
