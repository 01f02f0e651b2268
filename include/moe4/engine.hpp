#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "moe4/weights.hpp"

namespace moe4 {

/// No call needs more scratch than this: larger batches run in chunks.
inline constexpr size_t kMaxScratchBytes = size_t{792} << 20;
inline constexpr int64_t kMaxTokens = int64_t{1} << 24;

struct EngineOptions {
  Precision activations = Precision::bf16;
  std::string backend;           ///< Empty for the best one that can run.
  bool batch_invariant = false;  ///< A token's bits depend neither on its batch nor on tuning.
};

/// Packed experts in memory that the caller owns, and may move between calls.
struct PackedExperts {
  /// u8 [local experts, Engine::expert_bytes()], contiguous. A row is all of one expert's state.
  Matrix weights;
  /// i32 [1, experts]: each global id's row, or a negative number.
  Matrix expert_map;
  /// Without a map, the global id of row 0.
  int first_expert = 0;
};

/// One call's tensors, all on the engine's device.
struct Batch {
  Matrix x;        ///< [tokens, hidden]: BF16 or FP16, or on the CPU also FP32.
  Matrix ids;      ///< i32 or i64 [tokens, top_k]: global expert ids.
  Matrix weights;  ///< Floating-point [tokens, top_k].
  /// For the masked layout, instead of ids and weights: integer [1, local experts]. x then has an
  /// equal run of rows for each local expert, of which this many are valid. The other rows of
  /// `out` are left as they are.
  Matrix counts;
  Matrix out;  ///< Output: like x, and overlapping nothing else.
};

struct CallContext {
  Stream stream = nullptr;
  /// At least scratch_bytes(tokens), holding anything. If empty, the call borrows its own.
  std::span<std::byte> scratch;
  /// Forces one of Engine::tactics(). If empty, the engine chooses.
  std::string_view tactic;
};

enum class TacticOrigin { untuned, tuned, nearest };

/// "default", "tuned" or "nearest".
std::string_view to_string(TacticOrigin origin);

struct TacticChoice {
  std::string name;
  TacticOrigin origin = TacticOrigin::untuned;
};

/// The kernels for one spec on one device. It holds no weights, so equal layers can share one, and
/// any number of threads and streams may run it at once.
class Engine {
 public:
  /// `spec.intermediate` is this rank's width, and `local_experts` of `spec.experts` are here.
  Engine(const LayerSpec& spec, int local_experts, const DeviceInfo& device,
         const EngineOptions& options = {});

  [[nodiscard]] const LayerSpec& spec() const;
  [[nodiscard]] int local_experts() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] std::string_view backend() const;
  [[nodiscard]] size_t expert_bytes() const;

  /// Packs source(r) into row r of `packed`, for each r in `rows`, and waits for it. All are
  /// validated before any is written. Errors call row r "expert ids[r]", if `ids` is given.
  void pack(const ExpertSource& source, std::span<const int> rows, const Matrix& packed,
            Stream stream = nullptr, std::span<const int> ids = {}) const;

  /// Enough for any call of at most this many tokens, with any tactic.
  [[nodiscard]] size_t scratch_bytes(int64_t tokens) const;

  /// out[t] = sum over j of weights[t, j] * expert(ids[t, j])(x[t]). Does not synchronise.
  void run(const PackedExperts& experts, const Batch& batch, const CallContext& context = {}) const;

  /// The tactics that can serve this many tokens, the expected fastest first.
  [[nodiscard]] std::vector<std::string> tactics(int64_t tokens) const;
  [[nodiscard]] TacticChoice tactic_for(int64_t tokens) const;

  struct State;
  explicit Engine(std::shared_ptr<State> state) : state_(std::move(state)) {}
  [[nodiscard]] State& state() const { return *state_; }

 private:
  std::shared_ptr<State> state_;
};

}  // namespace moe4
