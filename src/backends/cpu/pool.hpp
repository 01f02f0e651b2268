#pragma once

#include <functional>

namespace moe4::cpu {

/// Calls body(i) for each i below `count`, in rising order of start, on at most `threads` threads,
/// of which the caller is one. `body` must not throw.
///
/// This is not OpenMP or oneTBB because GNU's OpenMP hangs in a forked child, and the others are
/// shared libraries of which a host may have loaded another copy.
void parallel_for(int count, int threads, const std::function<void(int)>& body);

}  // namespace moe4::cpu
