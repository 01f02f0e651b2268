// What a backend must answer. Engine validates every argument before it asks.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "layer/routing.hpp"
#include "layer/slots.hpp"
#include "moe4/router.hpp"

namespace moe4 {

/// What is fixed when a layer is loaded.
struct Problem {
  LayerSpec spec;  ///< With this rank's intermediate size.
  int local_experts = 0;
  Precision activations = Precision::bf16;
  DeviceInfo device;
};

/// One way to run a problem over the backend's one packed layout.
struct Tactic {
  std::string name;
  int id = 0;                       ///< The backend's own handle.
  int64_t max_tokens = kMaxTokens;  ///< The largest batch that it serves.
  /// All of a backend's invariant tactics give a token the same bits, in any batch.
  bool batch_invariant = true;
};

/// One chunk of a call, of at least one token.
struct Job {
  const std::byte* packed = nullptr;
  Slots slots;
  Matrix x;
  Matrix out;
  std::byte* scratch = nullptr;
  Stream stream = nullptr;
};

class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;

  /// Why this build cannot run the problem on its device; nothing if it can. Touches no device.
  [[nodiscard]] virtual std::optional<std::string> refusal(const Problem& problem) const = 0;

  /// A multiple of kAlignment.
  [[nodiscard]] virtual size_t expert_bytes(const Problem& problem) const = 0;

  /// Packs source(r) at packed + r * expert_bytes for each r in `rows`, and waits for it. The
  /// weights are in host memory or on the problem's device.
  virtual void pack(const Problem& problem, const ExpertSource& source, std::span<const int> rows,
                    std::byte* packed, Stream stream) const = 0;

  [[nodiscard]] virtual std::vector<Tactic> tactics(const Problem& problem) const = 0;

  /// The expected seconds for a batch, which ranks the tactics where nothing is tuned.
  [[nodiscard]] virtual double estimate(const Problem& /*problem*/, const Tactic& /*tactic*/,
                                        int64_t /*tokens*/) const {
    return 0;
  }

  /// Enough for any tactic. Never decreases as tokens grow.
  [[nodiscard]] virtual size_t scratch_bytes(const Problem& problem, int64_t tokens) const = 0;

  virtual void run(const Problem& problem, const Tactic& tactic, const Job& job) const = 0;
  virtual void route(const Problem& problem, const RoutingJob& job) const = 0;
};

/// Every backend, the preferred first.
std::span<const Backend* const> all_backends();

}  // namespace moe4
