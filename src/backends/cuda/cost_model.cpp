#include "backends/cuda/cost_model.hpp"

namespace moe4::cuda {

double estimate_streaming(const Problem&, int splits, int64_t tokens) {
  return tokens <= 8 ? 1e-6 / splits : 1;
}
double estimate_tiled(const Problem& problem, const TileCosts& costs, int64_t tokens) {
  const double mean = 1.0 * tokens * problem.spec.top_k / problem.spec.experts * 1.3;
  return mean < costs.tokens ? 1e-5 * costs.tokens : 1 - 1e-5 * costs.tokens;
}

}  // namespace moe4::cuda
