// Trial batches for timing: what the tuner and `moe4 bench` both run.
#pragma once

#include <vector>

#include "device/platform.hpp"
#include "moe4/engine.hpp"
#include "tuning/accuracy.hpp"

namespace moe4 {

double median(std::vector<double> samples);

/// Unit-variance BF16 values, in host memory that `keep` then owns.
Matrix random_tokens(int64_t rows, int64_t columns, std::vector<Memory>& keep);

/// How many copies of the packed weights it takes for none to stay in the last-level cache.
int copies_for_cold_cache(const Engine& engine);

/// A run of calls with random routing, as successive layers of a model would get. Each takes the
/// next copy of the weights, and within it the experts that were used longest ago.
class Workload {
 public:
  struct Capacity {
    int64_t tokens = 0;  ///< Of the largest batch.
    int copies = 1;      ///< Of the weights, counting the caller's.
    int batches = 1;     ///< How many of the largest batch get an input and an output each.
  };

  /// Waits for `stream`; all later work is on a stream of its own.
  Workload(Engine engine, const Matrix& packed, Capacity capacity, Allocator allocator,
           Stream stream);

  /// The fewest calls that together read more weights than the cache holds, within reason.
  [[nodiscard]] int calls_for_cold_cache(int64_t tokens) const;

  /// Draws the routing of the run. Earlier recordings must not be replayed afterwards.
  void prepare(int64_t tokens, int calls);

  /// The mean number of local experts that a call reads, and of slots that it computes.
  [[nodiscard]] double touched_experts() const { return touched_experts_; }
  [[nodiscard]] double local_slots() const { return local_slots_; }

  /// The run with one tactic. Its replays give seconds per call. The CPU is timed by `clock`.
  [[nodiscard]] Replay record(std::string_view tactic, const Clock& clock) const;

  /// How far the first call's result with one tactic is from that with another. It needs room
  /// for two batches.
  [[nodiscard]] Errors difference(std::string_view tactic, std::string_view standard) const;

 private:
  struct Call {
    PackedExperts experts;
    Batch batch;
  };

  Matrix take(DType dtype, int64_t rows, int64_t columns);
  void fill_tokens();
  void run(const Call& call, std::string_view tactic) const;

  Engine engine_;
  Allocator allocator_;
  std::vector<Memory> memory_;
  std::shared_ptr<void> stream_;  ///< After the memory, so that its work ends before that goes.
  std::vector<Matrix> copies_;
  Matrix x_;
  Matrix out_;
  Matrix ids_;
  Matrix weights_;
  Matrix scratch_;
  std::vector<Call> calls_;
  double touched_experts_ = 0;
  double local_slots_ = 0;
};

}  // namespace moe4
