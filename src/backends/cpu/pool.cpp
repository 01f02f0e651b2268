#include "backends/cpu/pool.hpp"

#include <hwy/cache_control.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace moe4::cpu {
namespace {

/// Bridges the gaps within a call and between layers, and then leaves the cores to the host.
constexpr std::chrono::microseconds kSpinTime{200};

/// Spins, and then sleeps, until a condition on sequentially consistent atomics holds.
class Signal {
 public:
  template <class Condition>
  void wait(Condition ready) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (ready()) return;
      hwy::Pause();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

/// A loop waits only for the calls that were started, never for a worker that is late to wake.
class Pool {
 public:
  void run(int count, int threads, const std::function<void(int)>& body) {
    const std::lock_guard one_loop_at_a_time(mutex_);
    for (; workers_ < threads - 1; ++workers_) std::thread(&Pool::work, this, workers_).detach();
    body_ = &body;
    count_ = count;
    std::fegetenv(&environment_);
    unfinished_ = count;
    queue_ = {count, threads - 1};
    started_.notify();
    take_part(-1);
    finished_.wait([this] { return unfinished_ == 0; });
  }

 private:
  struct alignas(8) Queue {
    int left;
    int workers;

    [[nodiscard]] bool open_to(int worker) const { return left > 0 && worker < workers; }
  };

  [[noreturn]] void work(int worker) {
    pthread_setname_np(pthread_self(), "moe4");
    while (true) {
      started_.wait([&] { return queue_.load().open_to(worker); });
      take_part(worker);
    }
  }

  void take_part(int worker) {
    for (Queue queue = queue_; queue.open_to(worker);) {
      if (!queue_.compare_exchange_weak(queue, {queue.left - 1, queue.workers})) continue;
      // If the caller flushes subnormals, the bits must not depend on who computes them.
      std::fesetenv(&environment_);
      (*body_)(count_ - queue.left);
      if (--unfinished_ == 0) finished_.notify();
      queue = queue_;
    }
  }

  std::mutex mutex_;
  int workers_ = 0;
  const std::function<void(int)>* body_ = nullptr;
  int count_ = 0;
  std::fenv_t environment_{};
  alignas(64) std::atomic<Queue> queue_{};
  alignas(64) std::atomic<int> unfinished_ = 0;
  Signal started_;
  Signal finished_;
};

/// Never destroyed, as its workers never end. A forked child has none of them, and perhaps a lock
/// held, so it starts afresh in the same storage.
Pool& pool() {
  static Pool* const instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&pool()) Pool; });
    return new Pool;
  }();
  return *instance;
}

// Made when the library loads, so that no fork can find it half made.
[[maybe_unused]] const Pool& kMadeAtLoad = pool();

}  // namespace

void parallel_for(int count, int threads, const std::function<void(int)>& body) {
  if (std::min(count, threads) > 1) {
    pool().run(count, std::min(count, threads), body);
  } else {
    for (int i = 0; i < count; ++i) body(i);
  }
}

}  // namespace moe4::cpu
