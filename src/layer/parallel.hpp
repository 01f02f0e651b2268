#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

namespace moe4 {

/// How many threads share `count` pieces of load-time work. More would only contend for memory.
inline size_t loader_threads(size_t count) {
  return std::min<size_t>({count, std::max(1U, std::thread::hardware_concurrency()), 8});
}

/// Calls body(index, thread) for each index, on threads that end with the call, so that loading
/// leaves nothing behind that a fork would break. Rethrows a failure.
template <class Body>
void parallel_load(size_t count, size_t threads, Body body) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers;
  workers.reserve(threads);
  for (size_t thread = 0; thread < threads; ++thread) {
    workers.push_back(std::async(std::launch::async, [&, thread] {
      for (size_t index = next++; index < count; index = next++) body(index, thread);
    }));
  }
  for (auto& worker : workers) worker.get();
}

}  // namespace moe4
