#include "tuning/tactic_table.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "layer/selection.hpp"

namespace moe4 {

std::shared_ptr<TacticTable> TacticTable::shared(const Problem& problem, const Backend& backend,
                                                 const EngineOptions& options) {
  auto table =
      std::make_shared<TacticTable>(problem, backend, allowed_tactics(backend, problem, options));
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<TacticTable>> tables;
  const std::scoped_lock lock(mutex);
  std::erase_if(tables, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<TacticTable>& entry = tables[table->cache_.identity()];
  if (auto existing = entry.lock()) return existing;
  table->tuned_ = table->cache_.read(table->warnings_);
  entry = table;
  return table;
}

TacticTable::TacticTable(const Problem& problem, const Backend& backend,
                         std::vector<Tactic> tactics)
    : problem_(problem),
      backend_(&backend),
      tactics_(std::move(tactics)),
      cache_(problem, backend.name(), tactics_),
      chosen_(largest_chunk(backend, problem) + 1) {}

std::vector<const Tactic*> TacticTable::ranked(int64_t tokens) const {
  std::vector<std::pair<double, const Tactic*>> costs;
  for (const Tactic& tactic : tactics_) {
    if (tokens > tactic.max_tokens) continue;
    costs.emplace_back(backend_->estimate(problem_, tactic, tokens), &tactic);
  }
  std::ranges::sort(costs);
  const auto order = costs | std::views::values;
  return {order.begin(), order.end()};
}

TacticTable::Choice TacticTable::decide(int64_t tokens) const {
  const Tactic* const expected = ranked(tokens).front();
  // Buckets speak only for sizes within a factor of two.
  std::vector<std::pair<double, const Tactic*>> neighbours;
  bool estimates_hold = true;
  const auto consult = [&](const TunedTactics::value_type& bucket) {
    const auto& [size, name] = bucket;
    const Tactic* tactic = &*std::ranges::find(tactics_, name, &Tactic::name);
    const double distance =
        static_cast<double>(std::max(size, tokens)) / static_cast<double>(std::min(size, tokens));
    if (distance > 2 || tokens > tactic->max_tokens) return;
    neighbours.emplace_back(distance, tactic);
    estimates_hold = estimates_hold && tactic == ranked(size).front();
  };
  const auto above = tuned_.lower_bound(tokens);
  if (above != tuned_.end()) consult(*above);
  if (above != tuned_.end() && above->first == tokens) {
    return {neighbours.front().second, TacticOrigin::tuned};
  }
  if (above != tuned_.begin()) consult(*std::prev(above));
  // Where the estimates were right on both sides, they know best where the winner changes.
  const Tactic* tactic = estimates_hold ? expected : std::ranges::min(neighbours).second;
  const bool measured_nearby = std::ranges::count(neighbours | std::views::values, tactic) != 0;
  return {tactic, measured_nearby ? TacticOrigin::nearest : TacticOrigin::untuned};
}

TacticTable::Choice TacticTable::explain(int64_t tokens) const {
  const std::scoped_lock lock(mutex_);
  const Choice choice = decide(tokens);
  chosen_.at(tokens) = static_cast<uint16_t>(choice.tactic - tactics_.data() + 1);
  return choice;
}

const Tactic& TacticTable::choose(int64_t tokens) const {
  const uint16_t known = chosen_.at(tokens).load(std::memory_order_relaxed);
  return known != 0 ? tactics_[known - 1] : *explain(tokens).tactic;
}

TunedTactics TacticTable::tuned() const {
  const std::scoped_lock lock(mutex_);
  return tuned_;
}

void TacticTable::set_tuned(TunedTactics tuned) {
  cache_.validate(tuned);
  const std::scoped_lock lock(mutex_);
  tuned_ = std::move(tuned);
  for (auto& entry : chosen_) entry.store(0, std::memory_order_relaxed);
}

std::vector<std::string> TacticTable::take_warnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace moe4
