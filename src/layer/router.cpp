#include <algorithm>

#include "device/transfer.hpp"
#include "layer/arena.hpp"
#include "layer/engine_state.hpp"
#include "layer/scratch.hpp"
#include "layer/validation.hpp"

namespace moe4 {
namespace {

/// Bounds the logits' scratch to 64 MiB.
constexpr int64_t kChunkTokens = 1 << 14;

/// A router's arrays in host memory, in the form that PackedRouter points at.
struct HostRouter {
  int width = 0;
  std::vector<uint16_t> planes;
  std::vector<float> logit_bias;
  std::vector<float> selection_bias;
  std::vector<float> expert_scale;
  std::vector<int32_t> token_experts;
};

std::vector<float> read_floats(std::string_view name, const Matrix& matrix, int64_t rows,
                               int64_t columns, Stream stream) {
  if (!matrix.present()) return {};
  expect(name, matrix, rows, columns, kFloatTypes);
  std::vector<Memory> keep;
  const Matrix host = on_host(matrix, keep, stream);
  std::vector<float> values(rows * columns);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const float value = values[row * columns + column] = load_float(host, row, column);
      require(!std::isnan(value), "{} is NaN at [{}, {}]", name, row, column);
    }
  }
  return values;
}

/// Splits the weights into BF16 planes that sum to them. Three planes hold all of an FP32.
std::vector<uint16_t> split_into_planes(const RouterWeights& weights, int experts, Stream stream) {
  const int64_t width = weights.weight.columns;
  std::vector<float> rest =
      read_floats("the router's weight", weights.weight, experts, width, stream);
  const auto scale = read_floats("the router's input_scale", weights.input_scale, 1, width, stream);
  if (!scale.empty()) {
    for (size_t i = 0; i < rest.size(); ++i) rest[i] *= scale[i % width];
  }
  const int64_t padded = round_up(width, PackedRouter::kColumnMultiple);
  const bool exact_in_one = weights.weight.dtype == DType::bf16 && scale.empty();
  const int64_t count = exact_in_one ? 1 : 3;
  std::vector<uint16_t> planes(count * experts * padded);
  for (int64_t row = 0; row < count * experts; ++row) {
    for (int64_t column = 0; column < width; ++column) {
      float& value = rest[row % experts * width + column];
      value -= decode_bf16(planes[row * padded + column] = encode_bf16(value));
    }
  }
  return planes;
}

std::vector<int32_t> read_token_experts(const LayerSpec& spec, const Matrix& table, Stream stream) {
  if (!table.present()) return {};
  expect("token_experts", table, std::max<int64_t>(table.rows, 1), spec.top_k, kIntegerTypes);
  std::vector<Memory> keep;
  const Matrix host = on_host(table, keep, stream);
  std::vector<int32_t> ids;
  for (int64_t token = 0; token < table.rows; ++token) {
    for (int choice = 0; choice < spec.top_k; ++choice) {
      const int64_t id = load_integer(host, token, choice);
      require(id >= 0 && id < spec.experts,
              "token_experts names expert {} for token {}, but the layer has {} experts", id, token,
              spec.experts);
      ids.push_back(static_cast<int32_t>(id));
    }
  }
  return ids;
}

HostRouter read_router(const LayerSpec& spec, const RouterWeights& weights, Stream stream) {
  require(weights.weight.columns <= kMaxWidth, "the router reads {} columns, but the limit is {}",
          weights.weight.columns, kMaxWidth);
  const auto per_expert = [&](std::string_view name, const Matrix& vector) {
    return read_floats(name, vector, 1, spec.experts, stream);
  };
  return {static_cast<int>(weights.weight.columns),
          split_into_planes(weights, spec.experts, stream),
          per_expert("the router's logit_bias", weights.logit_bias),
          per_expert("the router's selection_bias", weights.selection_bias),
          per_expert("the router's expert_scale", weights.expert_scale),
          read_token_experts(spec, weights.token_experts, stream)};
}

/// Lays the arrays out in `arena`, calling place(address, array) for each that is present.
template <class Place>
PackedRouter lay_out(const LayerSpec& spec, const HostRouter& host, Arena& arena, Place place) {
  const auto add = [&]<class T>(const std::vector<T>& array) -> const T* {
    if (array.empty()) return nullptr;
    T* address = arena.take<T>(array.size());
    place(address, std::as_bytes(std::span(array)));
    return address;
  };
  const int padded = round_up(host.width, PackedRouter::kColumnMultiple);
  return {.weight = add(host.planes),
          .planes = padded == 0 ? 0 : static_cast<int>(host.planes.size() / spec.experts / padded),
          .padded_width = padded,
          .logit_bias = add(host.logit_bias),
          .selection_bias = add(host.selection_bias),
          .expert_scale = add(host.expert_scale),
          .token_experts = add(host.token_experts),
          .vocabulary = static_cast<int>(host.token_experts.size() / spec.top_k)};
}

constexpr auto kOnlyMeasure = [](const void* /*address*/, std::span<const std::byte> /*array*/) {};

}  // namespace

struct Router::State {
  Engine engine;
  int width = 0;
  Memory memory;
  PackedRouter packed;

  HostRouter read_replacement(const RouterWeights& weights, Stream stream) const {
    HostRouter host = read_router(engine.spec(), weights, stream);
    Arena arena(memory.get());
    require(host.width == width && lay_out(engine.spec(), host, arena, kOnlyMeasure) == packed,
            "the new router has other tensors, shapes or types than the one that it replaces");
    return host;
  }

  void upload(const HostRouter& host, Stream stream) {
    Arena arena(memory.get());
    packed = lay_out(engine.spec(), host, arena, [&](void* to, std::span<const std::byte> array) {
      copy(to, engine.device(), array.data(), {}, array.size(), stream);
    });
  }
};

Router::Router(const Engine& engine, const RouterWeights& weights, const Allocator& allocator,
               Stream stream) {
  const HostRouter host = read_router(engine.spec(), weights, stream);
  Arena size;
  lay_out(engine.spec(), host, size, kOnlyMeasure);
  state_ = std::make_shared<State>(
      State{engine, host.width, allocator(size.bytes(), engine.device()), {}});
  state_->upload(host, stream);
}

void Router::update(const RouterWeights& weights, Stream stream) {
  state_->upload(state_->read_replacement(weights, stream), stream);
}

void Router::validate_update(const RouterWeights& weights, Stream stream) const {
  state_->read_replacement(weights, stream);
}

int Router::input_width() const { return state_->width; }
bool Router::hash_routed() const { return state_->packed.token_experts != nullptr; }

size_t Router::scratch_bytes(int64_t tokens) const {
  Arena arena;
  arena.take<float>(std::min(tokens, kChunkTokens) * state_->engine.spec().experts);
  return arena.bytes();
}

void Router::route(const RouterInput& input, const Matrix& ids, const Matrix& weights,
                   const CallContext& context) const {
  const LayerSpec& spec = state_->engine.spec();
  const Device device = state_->engine.device();
  const int64_t tokens = ids.rows;
  expect_token_count(tokens);
  expect("ids", ids, tokens, spec.top_k, kInt32Types, device);
  expect("weights", weights, tokens, spec.top_k, kFloat32Types, device);
  if (input.logits.present()) {
    require(!input.input.present(), "both router_input and logits are given, but one is enough");
    expect("logits", input.logits, tokens, spec.experts, kFloatTypes, device);
  } else {
    require(input_width() != 0, "this layer has no router matrix: pass logits, or ids and weights");
    expect("router_input", input.input, tokens, input_width(), token_types(device), device);
  }
  if (hash_routed()) {
    expect("token_ids", input.token_ids, tokens, 1, kIntegerTypes, device);
  } else {
    require(!input.token_ids.present(), "token_ids are given, but this layer is not hash-routed");
  }
  for (const NamedMatrix& output : {NamedMatrix{"ids", ids}, {"weights", weights}}) {
    expect_contiguous(output.name, output.matrix);
    expect_apart(output, {{"router_input", input.input},
                          {"logits", input.logits},
                          {"token_ids", input.token_ids},
                          {"scratch", as_matrix(context.scratch)}});
  }
  expect_apart({"ids", ids}, {{"weights", weights}});
  expect_apart({"scratch", as_matrix(context.scratch)},
               {{"router_input", input.input}, {"token_ids", input.token_ids}});
  if (tokens == 0) return;

  const Scratch scratch(scratch_bytes(tokens), device, context);
  const Engine::State& engine = state_->engine.state();
  for (int64_t first = 0; first < tokens; first += kChunkTokens) {
    const int64_t count = std::min(kChunkTokens, tokens - first);
    engine.backend->route(
        engine.problem,
        {.router = state_->packed,
         .input = {input.input.slice_rows(first, count), input.logits.slice_rows(first, count),
                   input.token_ids.slice_rows(first, count)},
         .tokens = static_cast<int>(count),
         .logits = Arena(scratch.bytes().data()).take<float>(count * spec.experts),
         .ids = static_cast<int32_t*>(ids.data) + first * spec.top_k,
         .weights = static_cast<float*>(weights.data) + first * spec.top_k,
         .stream = context.stream});
  }
}

}  // namespace moe4
