#include "layer/routing.hpp"

#include <array>

namespace moe4 {
namespace {

struct OneThread {
  static constexpr int kSize = 1;
  static constexpr int kExpertsEach = kMaxExperts;
  static int rank() { return 0; }

  template <class Visit>
  static void for_each(int experts, Visit visit) {
    for (int expert = 0; expert < experts; ++expert) visit(expert, expert);
  }

  static void sync() {}
  static float sum(float value) { return value; }
  static Candidate best(Candidate candidate) { return candidate; }
};

}  // namespace

void route_token(const LayerSpec& spec, const RoutingJob& job, int64_t token) {
  std::array<float, kMaxExperts> board;
  TokenRouter<OneThread>(spec, job, board.data()).route(token);
}

}  // namespace moe4
