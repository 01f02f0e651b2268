#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "device/transfer.hpp"
#include "layer/engine_state.hpp"
#include "layer/parallel.hpp"
#include "layer/scratch.hpp"
#include "layer/selection.hpp"
#include "layer/validation.hpp"

namespace moe4 {
namespace {

void validate_call(const Engine& engine, const PackedExperts& experts, const Batch& batch,
                   const CallContext& context) {
  const LayerSpec& spec = engine.spec();
  const Device device = engine.device();
  const int64_t tokens = batch.x.rows;
  validate_packed(engine, experts.weights);
  if (experts.expert_map.present()) {
    expect("expert_map", experts.expert_map, 1, spec.experts, kInt32Types, device);
    expect_contiguous("expert_map", experts.expert_map);
  }
  require(experts.first_expert >= 0 && experts.first_expert < spec.experts,
          "first_expert is {}, but the layer has {} experts", experts.first_expert, spec.experts);
  expect_token_count(tokens);
  expect("x", batch.x, tokens, spec.hidden, token_types(device), device);
  expect("out", batch.out, tokens, spec.hidden, std::array{batch.x.dtype}, device);
  if (batch.counts.present()) {
    expect("counts", batch.counts, 1, engine.local_experts(), kIntegerTypes, device);
    require(!batch.ids.present() && !batch.weights.present(),
            "counts come with ids or weights, but the masked layout takes neither");
    require(tokens % engine.local_experts() == 0,
            "x has {} rows, but the masked layout needs a multiple of the {} local experts", tokens,
            engine.local_experts());
  } else {
    expect("ids", batch.ids, tokens, spec.top_k, kIntegerTypes, device);
    expect("weights", batch.weights, tokens, spec.top_k, kFloatTypes, device);
  }
  const Matrix scratch = as_matrix(context.scratch);
  for (const NamedMatrix& output : {NamedMatrix{"out", batch.out}, {"scratch", scratch}}) {
    expect_apart(output, {{"x", batch.x},
                          {"ids", batch.ids},
                          {"weights", batch.weights},
                          {"counts", batch.counts},
                          {"expert_map", experts.expert_map},
                          {"the packed weights", experts.weights}});
  }
  expect_apart({"out", batch.out}, {{"scratch", scratch}});
}

const Tactic& pick_tactic(const Engine& engine, int64_t tokens, std::string_view forced) {
  const Engine::State& state = engine.state();
  if (forced.empty()) return state.tactics->choose(state.chunk_for(tokens));
  const auto ranked = state.tactics->ranked(state.chunk_for(tokens));
  const auto found = std::ranges::find(ranked, forced, &Tactic::name);
  if (found == ranked.end()) {
    fail(ErrorKind::invalid_argument, "tactic is '{}', but {} serves {} tokens with: {}", forced,
         engine.backend(), tokens, fmt::join(engine.tactics(tokens), ", "));
  }
  return **found;
}

Slots slots_of_chunk(const Engine& engine, const PackedExperts& experts, const Batch& batch,
                     int64_t first, int64_t count) {
  const bool masked = batch.counts.present();
  return {.tokens = static_cast<int>(count),
          .top_k = masked ? 1 : engine.spec().top_k,
          .experts = engine.spec().experts,
          .local_experts = engine.local_experts(),
          .ids = batch.ids.slice_rows(first, count),
          .weights = batch.weights.slice_rows(first, count),
          .expert_map = static_cast<const int32_t*>(experts.expert_map.data),
          .first_expert = experts.first_expert,
          .counts = batch.counts,
          .rows_per_expert = masked ? static_cast<int>(batch.x.rows / engine.local_experts()) : 0,
          .first_row = static_cast<int>(first)};
}

/// The same weights, with whatever `device` cannot read copied to the host.
ExpertWeights readable_from(Device device, ExpertWeights weights, Stream stream) {
  auto keep = std::make_shared<std::pair<std::shared_ptr<const void>, std::vector<Memory>>>();
  keep->first = std::exchange(weights.owner, keep);
  for (Fp4Matrix* matrix : {&weights.gate, &weights.up, &weights.down}) {
    for (Matrix* part : {&matrix->codes, &matrix->scales, &matrix->bias}) {
      if (part->device != device) *part = on_host(*part, keep->second, stream);
    }
  }
  return weights;
}

}  // namespace

Engine::State::State(const Problem& problem, const Backend& backend, const EngineOptions& options)
    : problem(problem),
      backend(&backend),
      expert_bytes(backend.expert_bytes(problem)),
      max_chunk(largest_chunk(backend, problem)),
      tactics(TacticTable::shared(problem, backend, options)) {}

int64_t Engine::State::chunk_for(int64_t tokens) const {
  if (tokens <= max_chunk) return std::max<int64_t>(1, tokens);
  return ceil_div(tokens, ceil_div(tokens, max_chunk));
}

Engine::Engine(const LayerSpec& spec, int local_experts, const DeviceInfo& device,
               const EngineOptions& options) {
  const Problem problem = make_problem(spec, local_experts, device, options);
  state_ = std::make_shared<State>(problem, select_backend(problem, options), options);
}

const LayerSpec& Engine::spec() const { return state_->problem.spec; }
int Engine::local_experts() const { return state_->problem.local_experts; }
Device Engine::device() const { return state_->problem.device.device; }
std::string_view Engine::backend() const { return state_->backend->name(); }
size_t Engine::expert_bytes() const { return state_->expert_bytes; }

void Engine::pack(const ExpertSource& source, std::span<const int> rows, const Matrix& packed,
                  Stream stream, std::span<const int> ids) const {
  validate_packed(*this, packed);
  std::vector<bool> seen(local_experts());
  for (const int row : rows) {
    require(row >= 0 && row < local_experts(), "cannot pack row {}: there are {} local experts",
            row, local_experts());
    require(!seen[row], "local expert {} is named twice", row);
    seen[row] = true;
  }
  parallel_load(rows.size(), loader_threads(rows.size()), [&](size_t index, size_t /*thread*/) {
    const int row = rows[index];
    validate_expert(spec(), source(row), row < std::ssize(ids) ? ids[row] : row, stream);
  });
  state_->backend->pack(
      state_->problem, [&](int row) { return readable_from(device(), source(row), stream); }, rows,
      static_cast<std::byte*>(packed.data), stream);
}

size_t Engine::scratch_bytes(int64_t tokens) const {
  expect_token_count(tokens);
  return state_->backend->scratch_bytes(state_->problem, std::min(tokens, state_->max_chunk));
}

void Engine::run(const PackedExperts& experts, const Batch& batch,
                 const CallContext& context) const {
  validate_call(*this, experts, batch, context);
  const int64_t tokens = batch.x.rows;
  if (tokens == 0) return;
  const Tactic& tactic = pick_tactic(*this, tokens, context.tactic);
  const int64_t chunk = state_->chunk_for(tokens);
  const Scratch scratch(scratch_bytes(chunk), device(), context);
  for (int64_t first = 0; first < tokens; first += chunk) {
    const int64_t count = std::min(chunk, tokens - first);
    state_->backend->run(state_->problem, tactic,
                         {.packed = static_cast<const std::byte*>(experts.weights.data),
                          .slots = slots_of_chunk(*this, experts, batch, first, count),
                          .x = batch.x.slice_rows(first, count),
                          .out = batch.out.slice_rows(first, count),
                          .scratch = scratch.bytes().data(),
                          .stream = context.stream});
  }
}

std::vector<std::string> Engine::tactics(int64_t tokens) const {
  expect_token_count(tokens);
  std::vector<std::string> names;
  for (const Tactic* tactic : state_->tactics->ranked(state_->chunk_for(tokens))) {
    names.push_back(tactic->name);
  }
  return names;
}

TacticChoice Engine::tactic_for(int64_t tokens) const {
  expect_token_count(tokens);
  const auto [tactic, origin] = state_->tactics->explain(state_->chunk_for(tokens));
  return {tactic->name, origin};
}

}  // namespace moe4
