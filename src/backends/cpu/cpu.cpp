#include "backends/cpu/cpu.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/cpu/kernels.hpp"
#include "backends/cpu/pool.hpp"
#include "layer/arena.hpp"
#include "layer/parallel.hpp"

namespace moe4::cpu {
namespace {

/// Waking another thread pays only if it has about this many values to move.
constexpr int64_t kValuesPerThread = 1 << 15;

Workspace lay_out(const LayerSpec& spec, int64_t tokens, int word_columns, Arena& arena) {
  const PackedExpert layout(spec);
  const int64_t slots = tokens * spec.top_k;
  const auto operands = [&](int columns, int64_t least_words) {
    const int64_t words = round_up(columns / word_columns, kChunkWords);
    return Operands{arena.take<Word>(slots * std::max(words, least_words) + kOverreadWords), words};
  };
  Workspace work{.places = arena.take<int32_t>(slots),
                 .tokens = arena.take<int32_t>(slots),
                 .weights = arena.take<float>(slots),
                 .hidden = operands(layout.gate_up.outputs(), 0),
                 .inputs = operands(layout.gate_up.columns, layout.down.outputs())};
  work.outputs = reinterpret_cast<float*>(work.inputs.words);
  return work;
}

/// Sorts the slots by expert, and splits each expert's evenly into teams.
std::vector<Team> form_teams(const Slots& slots, const Workspace& work) {
  std::vector<int> next(slots.local_experts);
  for (int slot = 0; slot < slots.size(); ++slot) {
    const int expert = work.places[slot] = slots.expert(slot / slots.top_k, slot % slots.top_k);
    if (expert != Slots::kNone) ++next[expert];
  }
  std::vector<Team> teams;
  for (int expert = 0, first = 0; expert < slots.local_experts; ++expert) {
    int left = std::exchange(next[expert], first);
    while (left > 0) {
      const int size = ceil_div(left, ceil_div(left, kTeamSlots));
      teams.push_back({expert, first, size});
      first += size;
      left -= size;
    }
  }
  for (int slot = 0; slot < slots.size(); ++slot) {
    if (work.places[slot] == Slots::kNone) continue;
    const int place = work.places[slot] = next[work.places[slot]]++;
    work.tokens[place] = slot / slots.top_k;
    work.weights[place] = slots.weight(slot / slots.top_k, slot % slots.top_k);
  }
  return teams;
}

/// Tasks start long, so that weights stream and activations stay in one core's cache, and shrink
/// with the work that is left, so that the threads end together however uneven the teams are.
std::vector<Task> plan_tasks(std::span<const Team> teams, int panels, int threads) {
  constexpr int64_t kSlotsPerRead = 4;  // Reading a panel costs as much as this many products.
  int64_t left = 0;
  for (const Team& team : teams) left += (team.size + kSlotsPerRead) * panels;
  std::vector<Task> tasks;
  for (const Team& team : teams) {
    const int64_t cost = team.size + kSlotsPerRead;
    for (int first = 0; first < panels; first += tasks.back().panels) {
      const int64_t count = std::clamp<int64_t>(left / (cost * threads * 2), 1, panels - first);
      tasks.push_back({team, first, static_cast<int>(count)});
      left -= count * cost;
    }
  }
  return tasks;
}

int threads_for(const Problem& problem, int64_t values) {
  return static_cast<int>(
      std::min<int64_t>(problem.device.multiprocessors, ceil_div(values, kValuesPerThread)));
}

/// Calls body(token) for each token, in runs long enough to be worth handing out.
template <class Body>
void for_each_token(const Problem& problem, int tokens, int64_t values_each, Body body) {
  const auto run = static_cast<int>(ceil_div(kValuesPerThread, values_each));
  parallel_for(ceil_div(tokens, run), problem.device.multiprocessors, [&](int index) {
    for (int token = index * run; token < std::min(tokens, (index + 1) * run); ++token) body(token);
  });
}

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu"; }

  [[nodiscard]] std::optional<std::string> refusal(const Problem& problem) const override {
    if (problem.device.device.kind != DeviceKind::cpu) return "runs only on the CPU";
    if (problem.activations != Precision::bf16) return "has no lossy activations";
    return std::nullopt;
  }

  [[nodiscard]] size_t expert_bytes(const Problem& problem) const override {
    return PackedExpert(problem.spec).bytes();
  }

  void pack(const Problem& problem, const ExpertSource& source, std::span<const int> rows,
            std::byte* packed, Stream /*stream*/) const override {
    parallel_load(rows.size(), loader_threads(rows.size()), [&](size_t index, size_t /*thread*/) {
      pack_expert(problem.spec, source(rows[index]), packed + rows[index] * expert_bytes(problem));
    });
  }

  [[nodiscard]] std::vector<Tactic> tactics(const Problem& /*problem*/) const override {
    std::vector<Tactic> tactics;
    for (const Kernels& kernels : supported_kernels()) {
      tactics.push_back({.name = std::string(kernels.name),
                         .id = static_cast<int>(tactics.size()),
                         .batch_invariant = tactics.empty()});
    }
    return tactics;
  }

  [[nodiscard]] size_t scratch_bytes(const Problem& problem, int64_t tokens) const override {
    Arena arena;
    lay_out(problem.spec, tokens, 1, arena);
    return arena.bytes();
  }

  void run(const Problem& problem, const Tactic& tactic, const Job& job) const override {
    const LayerSpec& spec = problem.spec;
    const Kernels& kernels = supported_kernels()[tactic.id];
    Arena arena(job.scratch);
    const Call call{spec, job, PackedExpert(spec),
                    lay_out(spec, job.slots.tokens, kernels.word_columns, arena)};
    const std::vector<Team> teams = form_teams(job.slots, call.work);
    const auto multiply = [&](auto kernel, const PackedMatrix& matrix) {
      const int threads = problem.device.multiprocessors;
      const std::vector<Task> tasks = plan_tasks(teams, matrix.panels, std::max(threads, 1));
      parallel_for(static_cast<int>(tasks.size()), threads, [&](int i) { kernel(call, tasks[i]); });
    };

    parallel_for(static_cast<int>(teams.size()),
                 threads_for(problem, int64_t{job.slots.size()} * spec.hidden),
                 [&](int i) { kernels.gather(call, teams[i]); });
    multiply(kernels.gate_up, call.layout.gate_up);
    multiply(kernels.down, call.layout.down);
    for_each_token(problem, job.slots.tokens, int64_t{job.slots.top_k} * spec.hidden,
                   [&](int token) { kernels.combine(call, token); });
  }

  void route(const Problem& problem, const RoutingJob& job) const override {
    const LayerSpec& spec = problem.spec;
    if (job.input.input.present()) {
      const int across = ceil_div(spec.experts, kRouterExperts);
      parallel_for(ceil_div(job.tokens, kRouterTokens) * across, problem.device.multiprocessors,
                   [&](int i) {
                     supported_kernels().front().logits(spec, job, i / across * kRouterTokens,
                                                        i % across * kRouterExperts);
                   });
    }
    constexpr int64_t kValuesPerScore = 32;  // Scores are scalar code.
    for_each_token(problem, job.tokens, spec.experts * kValuesPerScore, [&](int token) {
      std::array<float, kMaxExperts> scores;
      std::array<float, kMaxExperts> keys;
      route_token<OneThread>(spec, job, token, scores.data(), keys.data());
    });
  }
};

}  // namespace
}  // namespace moe4::cpu

const moe4::Backend& moe4::cpu_backend() {
  static const cpu::CpuBackend backend;
  return backend;
}
