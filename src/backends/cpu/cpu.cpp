#include "backends/cpu/cpu.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "backends/cpu/kernels.hpp"
#include "backends/cpu/pool.hpp"
#include "layer/arena.hpp"
#include "layer/parallel.hpp"

namespace moe4::cpu {
namespace {

/// Waking another thread pays only if it has about this many values to move.
constexpr int64_t kValuesPerThread = 1 << 15;

int threads_of(const Problem& problem) { return std::max(problem.device.multiprocessors, 1); }

/// Enough to hide each stage's start and end. More would spill from the cache.
int wave_slots(const Problem& problem) { return kTeamSlots / 2 * std::max(threads_of(problem), 4); }

Workspace lay_out(const Problem& problem, int64_t tokens, int word_columns, Arena& arena) {
  const PackedExpert layout(problem.spec);
  const int64_t slots = tokens * problem.spec.top_k;
  const int64_t rows = std::min<int64_t>(slots, wave_slots(problem));
  const auto operands = [&](int columns, int64_t least_words) {
    const int64_t words = round_up(columns / word_columns, kChunkWords);
    return Operands{arena.take<Word>(rows * std::max(words, least_words) + kOverreadWords), words};
  };
  const bool split = rows < slots && problem.spec.top_k > 1;
  Workspace work{.slots = arena.take<Slot>(slots),
                 .last_slots = arena.take<int32_t>(tokens),
                 .partial_sums = arena.take<float>(split ? tokens * problem.spec.hidden : 0),
                 .hidden = operands(layout.gate_up.outputs(), 0),
                 .inputs = operands(layout.gate_up.columns, layout.down.outputs())};
  work.outputs = reinterpret_cast<float*>(work.inputs.words);
  return work;
}

/// Fills in the workspace's slots, and gives the number that each local expert has.
std::vector<int> sort_slots(const Slots& choices, const Workspace& work) {
  const auto for_each_choice = [&](auto visit) {
    for (int token = 0; token < choices.tokens; ++token) {
      for (int choice = 0; choice < choices.top_k; ++choice) {
        const int expert = choices.expert(token, choice);
        if (expert != Slots::kNone) visit(token, choice, expert);
      }
    }
  };
  std::vector<int> counts(choices.local_experts);
  for_each_choice([&](int /*token*/, int /*choice*/, int expert) { ++counts[expert]; });
  std::vector<int> ends(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), ends.begin(), 0);
  for_each_choice([&](int token, int choice, int expert) {
    work.slots[ends[expert]++] = {token, choices.weight(token, choice), Slot::kNone, Slot::kNone};
  });
  std::fill_n(work.last_slots, choices.tokens, Slot::kNone);
  for (int index = 0; index < ends.back(); ++index) {
    Slot& slot = work.slots[index];
    slot.previous = std::exchange(work.last_slots[slot.token], index);
    if (slot.previous != Slot::kNone) work.slots[slot.previous].next = index;
  }
  return counts;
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

/// Calls body(row) for each row, in runs long enough to be worth handing out.
template <class Body>
void for_each_row(int rows, int64_t values_each, int threads, Body body) {
  const auto run = static_cast<int>(ceil_div(kValuesPerThread, values_each));
  parallel_for(ceil_div(rows, run), threads, [&](int index) {
    for (int row = index * run; row < std::min(rows, (index + 1) * run); ++row) body(row);
  });
}

void run_wave(const Kernels& kernels, const Wave& wave, std::span<const Team> teams, int threads) {
  const auto multiply = [&](auto kernel, const PackedMatrix& matrix) {
    const std::vector<Task> tasks = plan_tasks(teams, matrix.panels, threads);
    parallel_for(static_cast<int>(tasks.size()), threads, [&](int i) { kernel(wave, tasks[i]); });
  };
  const auto for_each_member = [&](auto kernel, int values_each) {
    for_each_row(wave.size, values_each, threads, [&](int index) {
      const Team& team = *std::prev(std::ranges::upper_bound(teams, index, {}, &Team::first));
      kernel(wave, team, index - team.first);
    });
  };
  for_each_member(kernels.gather, wave.spec.hidden);
  multiply(kernels.gate_up, wave.layout.gate_up);
  if (kernels.encode_hidden != nullptr)
    for_each_member(kernels.encode_hidden, wave.spec.intermediate);
  multiply(kernels.down, wave.layout.down);
  for_each_row(wave.size, wave.spec.hidden, threads, [&](int i) { kernels.combine(wave, i); });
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
    lay_out(problem, tokens, 1, arena);
    return arena.bytes();
  }

  void run(const Problem& problem, const Tactic& tactic, const Job& job) const override {
    const Kernels& kernels = supported_kernels()[tactic.id];
    const int threads = threads_of(problem);
    Arena arena(job.scratch);
    Wave wave{problem.spec, job, PackedExpert(problem.spec),
              lay_out(problem, job.slots.tokens, kernels.word_columns, arena)};
    const std::vector<int> counts = sort_slots(job.slots, wave.work);
    std::vector<Team> teams;
    for (int expert = 0; expert < problem.local_experts; ++expert) {
      for (int left = counts[expert]; left > 0; left -= teams.back().size) {
        const int size = ceil_div(left, ceil_div(left, kTeamSlots));
        if (wave.size + size > wave_slots(problem)) {
          run_wave(kernels, wave, teams, threads);
          wave.first += std::exchange(wave.size, 0);
          teams.clear();
        }
        teams.push_back({expert, wave.size, size});
        wave.size += size;
      }
    }
    run_wave(kernels, wave, teams, threads);
    if (job.slots.masked()) return;
    for_each_row(job.slots.tokens, problem.spec.hidden, threads, [&](int token) {
      if (wave.work.last_slots[token] == Slot::kNone) kernels.clear(job.out, token);
    });
  }

  void route(const Problem& problem, const RoutingJob& job) const override {
    const LayerSpec& spec = problem.spec;
    if (job.input.input.present()) {
      const int across = ceil_div(spec.experts, kRouterExperts);
      parallel_for(ceil_div(job.tokens, kRouterTokens) * across, threads_of(problem), [&](int i) {
        supported_kernels().front().logits(spec, job, i / across * kRouterTokens,
                                           i % across * kRouterExperts);
      });
    }
    constexpr int64_t kValuesPerScore = 32;  // Scores are scalar code.
    for_each_row(job.tokens, spec.experts * kValuesPerScore, threads_of(problem),
                 [&](int token) { route_token(spec, job, token); });
  }
};

}  // namespace
}  // namespace moe4::cpu

const moe4::Backend& moe4::cpu_backend() {
  static const cpu::CpuBackend backend;
  return backend;
}
