#include "moe4/layer.hpp"

#include <algorithm>
#include <numeric>

#include "layer/arena.hpp"
#include "layer/scratch.hpp"
#include "layer/sharding.hpp"
#include "layer/validation.hpp"

namespace moe4 {
namespace {

/// A larger batch is routed and run in parts, which bounds the scratch for its ids and weights.
constexpr int64_t kRoutedTokens = 1 << 15;

/// The scratch of a call that routes. The router and then the experts use `rest`.
struct RoutedScratch {
  Arena arena;
  int32_t* ids;
  float* weights;
  std::span<std::byte> rest;

  RoutedScratch(const Layer& layer, int64_t tokens, std::byte* buffer) : arena(buffer) {
    tokens = std::min(tokens, kRoutedTokens);
    const size_t rest_bytes =
        std::max(layer.engine().scratch_bytes(tokens), layer.router().scratch_bytes(tokens));
    ids = arena.take<int32_t>(tokens * layer.spec().top_k);
    weights = arena.take<float>(tokens * layer.spec().top_k);
    rest = {arena.take<std::byte>(rest_bytes), rest_bytes};
  }
};

}  // namespace

Layer::Layer(const LayerWeights& weights, Device device, const LayerOptions& options)
    : Layer(weights, describe(device), options) {}

Layer::Layer(const LayerWeights& weights, const DeviceInfo& device, const LayerOptions& options)
    : spec_(weights.spec),
      tp_(options.tp),
      local_index_(local_indices(spec_, options)),
      engine_(shard_spec(spec_, tp_), count_local(local_index_), device, options.engine),
      router_(engine_, weights.router, options.allocator, options.stream),
      weights_(options.allocator(engine_.local_experts() * engine_.expert_bytes(), device.device)) {
  experts_.weights = Matrix::dense(weights_.get(), DType::u8, engine_.local_experts(),
                                   static_cast<int64_t>(engine_.expert_bytes()), device.device);
  if (options.expert_map.empty()) {
    experts_.first_expert =
        static_cast<int>(std::ranges::find(local_index_, 0) - local_index_.begin());
  } else {
    const size_t bytes = local_index_.size() * sizeof(int32_t);
    expert_map_ = options.allocator(bytes, device.device);
    copy(expert_map_.get(), device.device, local_index_.data(), {}, bytes, options.stream);
    experts_.expert_map =
        Matrix::dense(expert_map_.get(), DType::i32, 1, spec_.experts, device.device);
  }
  std::vector<int> all(spec_.experts);
  std::iota(all.begin(), all.end(), 0);
  update(weights.expert, all, options.stream);
}

void Layer::update(const ExpertSource& source, std::span<const int> ids, Stream stream) {
  require(static_cast<bool>(source), "the layer's weights have no expert source");
  std::vector<int> rows;
  std::vector<int> id_of_row(engine_.local_experts());
  for (const int id : ids) {
    require(id >= 0 && id < spec_.experts, "cannot replace expert {}: the layer has {}", id,
            spec_.experts);
    if (local_index_[id] < 0) continue;
    rows.push_back(local_index_[id]);
    id_of_row[rows.back()] = id;
  }
  const auto shard = [&](int row) {
    ExpertWeights whole = source(id_of_row[row]);
    validate_shapes(spec_, whole, id_of_row[row]);
    return shard_expert(spec_, tp_, std::move(whole));
  };
  engine_.pack(shard, rows, experts_.weights, stream, id_of_row);
}

void Layer::update(const LayerWeights& weights, std::span<const int> ids, Stream stream) {
  require(weights.spec == spec_, "the new weights have another spec than the layer's");
  const RouterWeights& router = weights.router;
  const bool has_router = router.weight.present() || router.input_scale.present() ||
                          router.logit_bias.present() || router.selection_bias.present() ||
                          router.expert_scale.present() || router.token_experts.present();
  if (has_router) router_.validate_update(router, stream);
  update(weights.expert, ids, stream);
  if (has_router) router_.update(router, stream);
}

size_t Layer::scratch_bytes(int64_t tokens) const {
  expect_token_count(tokens);
  return RoutedScratch(*this, tokens, nullptr).arena.bytes();
}

void Layer::forward(const Batch& batch, const CallContext& context) const {
  engine_.run(experts_, batch, context);
}

void Layer::forward(const Matrix& x, const Matrix& out, RouterInput routing,
                    const CallContext& context) const {
  const Device device = engine_.device();
  const int64_t tokens = x.rows;
  expect("x", x, tokens, spec_.hidden, token_types(device), device);
  expect("out", out, tokens, spec_.hidden, std::array{x.dtype}, device);
  if (!routing.input.present() && !routing.logits.present()) {
    require(router_.input_width() == 0 || router_.input_width() == spec_.hidden,
            "this layer's router reads {} columns and its experts {}: pass router_input",
            router_.input_width(), spec_.hidden);
    require(spec_.routing.rms_epsilon == 0,
            "this layer's router normalises its own input, which is not the experts': pass "
            "router_input");
    routing.input = x;
  }
  const Matrix given_scratch = as_matrix(context.scratch);
  for (const NamedMatrix& input : {NamedMatrix{"x", x},
                                   {"router_input", routing.input},
                                   {"logits", routing.logits},
                                   {"token_ids", routing.token_ids}}) {
    require(!input.matrix.present() || input.matrix.rows == tokens, "{} has {} rows, but x has {}",
            input.name, input.matrix.rows, tokens);
    expect_apart({"out", out}, {input, {"scratch", given_scratch}});
    expect_apart({"scratch", given_scratch}, {input});
  }

  const Scratch scratch(scratch_bytes(tokens), device, context);
  const RoutedScratch parts(*this, tokens, scratch.bytes().data());
  const CallContext inner{context.stream, parts.rest, context.tactic};
  int64_t first = 0;
  do {  // An empty batch still has its arguments checked.
    const int64_t count = std::min(kRoutedTokens, tokens - first);
    const Batch batch{
        .x = x.slice_rows(first, count),
        .ids = Matrix::dense(parts.ids, DType::i32, count, spec_.top_k, device),
        .weights = Matrix::dense(parts.weights, DType::f32, count, spec_.top_k, device),
        .out = out.slice_rows(first, count)};
    router_.route({routing.input.slice_rows(first, count), routing.logits.slice_rows(first, count),
                   routing.token_ids.slice_rows(first, count)},
                  batch.ids, batch.weights, inner);
    engine_.run(experts_, batch, inner);
    first += count;
  } while (first < tokens);
}

}  // namespace moe4
