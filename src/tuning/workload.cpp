#include "tuning/workload.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "format/numbers.hpp"
#include "layer/engine_state.hpp"

namespace moe4 {
namespace {

constexpr int kMostCalls = 64;
constexpr int64_t kLeastRows = 4096;  ///< Enough that small batches each get rows of their own.

/// A cache does not evict strictly in order, so reading its size once over is not enough.
double cold_bytes(const Engine& engine) {
  return 3 * static_cast<double>(engine.state().problem.device.l2_cache);
}

size_t bytes_of(const Matrix& dense) { return dense.rows * dense.columns * size_of(dense.dtype); }

void copy_rows(const Matrix& to, const Matrix& from, Stream stream) {
  copy(to.data, to.device, from.data, from.device, bytes_of(from), stream);
}

/// One call's ids. Each token draws distinct experts evenly, as top-k of random logits does. The
/// local ones are then renumbered in order of appearance from `next`, which moves past them.
void draw_ids(const Engine& engine, std::span<int32_t> ids, std::minstd_rand& random, int& next) {
  const LayerSpec& spec = engine.spec();
  std::vector<int32_t> deck(spec.experts);
  std::iota(deck.begin(), deck.end(), 0);
  std::vector<int32_t> renumbered(engine.local_experts(), -1);
  for (size_t slot = 0; slot < ids.size(); ++slot) {
    const size_t choice = slot % spec.top_k;
    std::swap(deck[choice], deck[choice + random() % (deck.size() - choice)]);
    int32_t id = deck[choice];
    if (id < engine.local_experts()) {
      if (renumbered[id] < 0) renumbered[id] = next++ % engine.local_experts();
      id = renumbered[id];
    }
    ids[slot] = id;
  }
}

}  // namespace

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

Matrix random_tokens(int64_t rows, int64_t columns, std::vector<Memory>& keep) {
  auto* values =
      reinterpret_cast<uint16_t*>(keep.emplace_back(allocate(rows * columns * 2, {})).get());
  std::minstd_rand random;  // NOLINT(*-random-generator-seed): every run gets the same tokens.
  std::normal_distribution<float> normal;
  std::generate_n(values, rows * columns, [&] { return encode_bf16(normal(random)); });
  return Matrix::dense(values, DType::bf16, rows, columns);
}

int copies_for_cold_cache(const Engine& engine) {
  const auto bytes = static_cast<double>(engine.local_experts() * engine.expert_bytes());
  return static_cast<int>(std::clamp<double>(std::ceil(cold_bytes(engine) / bytes), 1, kMostCalls));
}

Workload::Workload(Engine engine, const Matrix& packed, Capacity capacity, Allocator allocator,
                   Stream stream)
    : engine_(std::move(engine)), allocator_(std::move(allocator)), copies_{packed} {
  const LayerSpec& spec = engine_.spec();
  const int64_t rows = std::max(std::min(kLeastRows, kMostCalls * capacity.tokens),
                                capacity.batches * capacity.tokens);
  scratch_ = take(DType::u8, 1, static_cast<int64_t>(engine_.scratch_bytes(capacity.tokens)));
  x_ = take(DType::bf16, rows, spec.hidden);
  out_ = take(DType::bf16, rows, spec.hidden);
  ids_ = take(DType::i32, rows, spec.top_k);
  weights_ = take(DType::f32, rows, spec.top_k);
  while (std::ssize(copies_) < capacity.copies) {
    copies_.push_back(take(DType::u8, packed.rows, packed.columns));
  }
  // A host's allocator may hand out memory that the stream's earlier work still uses.
  stream_ = platform(engine_.device().kind).stream_after(engine_.device().index, stream);
  for (size_t i = 1; i < copies_.size(); ++i) copy_rows(copies_[i], packed, stream_.get());
  fill_tokens();
}

Matrix Workload::take(DType dtype, int64_t rows, int64_t columns) {
  Matrix matrix = Matrix::dense(nullptr, dtype, rows, columns, engine_.device());
  matrix.data = memory_.emplace_back(allocator_(bytes_of(matrix), matrix.device)).get();
  return matrix;
}

/// Drawing every row would take longer than tuning, so a prime number of them is repeated.
void Workload::fill_tokens() {
  std::vector<Memory> keep;
  int64_t filled = std::min<int64_t>(x_.rows, 61);
  copy_rows(x_, random_tokens(filled, x_.columns, keep), stream_.get());
  for (; filled < x_.rows; filled *= 2) {
    const int64_t count = std::min(filled, x_.rows - filled);
    copy_rows(x_.slice_rows(filled, count), x_.slice_rows(0, count), stream_.get());
  }
  std::vector<float> weights(weights_.rows * weights_.columns);
  for (size_t slot = 0; slot < weights.size(); ++slot) {
    weights[slot] = static_cast<float>(slot % 7 + 1) / static_cast<float>(4 * weights_.columns);
  }
  copy(weights_.data, weights_.device, weights.data(), {}, bytes_of(weights_), stream_.get());
}

int Workload::calls_for_cold_cache(int64_t tokens) const {
  const LayerSpec& spec = engine_.spec();
  const double untouched = std::pow(1 - static_cast<double>(spec.top_k) / spec.experts, tokens);
  const double bytes =
      (1 - untouched) * static_cast<double>(engine_.local_experts() * engine_.expert_bytes());
  return static_cast<int>(
      std::clamp<double>(std::ceil(cold_bytes(engine_) / bytes), 1, kMostCalls));
}

void Workload::prepare(int64_t tokens, int calls) {
  const int64_t batches = std::min<int64_t>(calls, x_.rows / tokens);
  const int64_t slots = tokens * ids_.columns;
  std::vector<int32_t> ids(batches * slots);
  std::minstd_rand random(tokens * 1'000'003);
  std::vector<int> next(copies_.size());
  for (int64_t batch = 0; batch < batches; ++batch) {
    draw_ids(engine_, std::span(ids).subspan(batch * slots, slots), random,
             next[batch % next.size()]);
  }
  copy(ids_.data, ids_.device, ids.data(), {}, ids.size() * sizeof(int32_t), stream_.get());
  const auto local =
      std::ranges::count_if(ids, [&](int id) { return id < engine_.local_experts(); });
  local_slots_ = static_cast<double>(local) / static_cast<double>(batches);
  touched_experts_ = std::reduce(next.begin(), next.end()) / static_cast<double>(batches);

  calls_.clear();
  for (int call = 0; call < calls; ++call) {
    const auto rows = [&](const Matrix& all) {
      return all.slice_rows(call % batches * tokens, tokens);
    };
    calls_.push_back(
        {{copies_[call % copies_.size()]},
         {.x = rows(x_), .ids = rows(ids_), .weights = rows(weights_), .out = rows(out_)}});
  }
}

void Workload::run(const Call& call, std::string_view tactic) const {
  engine_.run(call.experts, call.batch,
              {stream_.get(), {scratch_.at(0, 0), bytes_of(scratch_)}, tactic});
}

Replay Workload::record(std::string_view tactic, const Clock& clock) const {
  const auto work = [this, name = std::string(tactic)] {
    for (const Call& call : calls_) run(call, name);
  };
  const Device device = engine_.device();
  return [replay = platform(device.kind).record(work, device.index, stream_.get(), clock),
          calls = static_cast<double>(calls_.size())](int times) { return replay(times) / calls; };
}

Errors Workload::difference(std::string_view tactic, std::string_view standard) const {
  const Device device = engine_.device();
  Call call = calls_.front();
  const int64_t tokens = call.batch.x.rows;
  const std::array results{out_.slice_rows(0, tokens), out_.slice_rows(tokens, tokens)};
  for (const auto& [name, result] : {std::pair{tactic, results[0]}, {standard, results[1]}}) {
    // What the run leaves unwritten, or takes from an earlier run's scratch, is then NaN.
    for (const Matrix& stale : {result, scratch_}) {
      platform(device.kind).fill(stale.data, 0xFF, bytes_of(stale), device.index, stream_.get());
    }
    call.batch.out = result;
    run(call, name);
  }

  // In pieces that stay in the host's cache.
  const int64_t step = std::min(tokens, ceil_div(int64_t{1} << 19, out_.columns));
  std::vector<uint16_t> buffer(2 * step * out_.columns);
  const Matrix host = Matrix::dense(buffer.data(), DType::bf16, 2 * step, out_.columns);
  Comparison comparison;
  for (int64_t first = 0; first < tokens; first += step) {
    const int64_t count = std::min(step, tokens - first);
    const std::array pieces{host.slice_rows(0, count), host.slice_rows(step, count)};
    for (const int i : {0, 1})
      copy_rows(pieces[i], results[i].slice_rows(first, count), stream_.get());
    comparison.add(pieces[0], pieces[1]);
  }
  return comparison.errors();
}

}  // namespace moe4
