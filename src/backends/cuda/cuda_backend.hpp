#pragma once

#include "backends/backend.hpp"

namespace moe4::cuda {

/// What sm80 and sm90 share: the packed layout, the router, the path for few tokens, and all of the
/// path for many except its two products.
class CudaBackend : public Backend {
 public:
  [[nodiscard]] size_t expert_bytes(const Problem& problem) const final;
  void pack(const Problem& problem, const ExpertSource& source, std::span<const int> rows,
            std::byte* packed, Stream stream) const final;
  [[nodiscard]] std::vector<Tactic> tactics(const Problem& problem) const final;
  [[nodiscard]] double estimate(const Problem& problem, const Tactic& tactic,
                                int64_t tokens) const final;
  [[nodiscard]] size_t scratch_bytes(const Problem& problem, int64_t tokens) const final;
  void run(const Problem& problem, const Tactic& tactic, const Job& job) const final;
  void route(const Problem& problem, const RoutingJob& job) const final;

 protected:
  [[nodiscard]] virtual bool has_clusters() const = 0;

  /// Their ids are the backend's indices of tile shapes, which the other two receive.
  [[nodiscard]] virtual std::vector<Tactic> tile_tactics(const Problem& problem) const = 0;
  [[nodiscard]] virtual double estimate_tiles(const Problem& problem, int shape,
                                              int64_t tokens) const = 0;
  virtual void run_tiles(const Problem& problem, int shape, const Job& job) const = 0;
};

/// Why the device is no GPU that these targets and the shared kernels run on, if it is not.
std::optional<std::string> device_refusal(const DeviceInfo& device, std::string_view targets,
                                          size_t shared_bytes);

const Backend& sm80_backend();
const Backend& sm90_backend();
const Backend& blackwell_backend();

}  // namespace moe4::cuda
