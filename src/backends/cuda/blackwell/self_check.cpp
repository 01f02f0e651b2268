#include "backends/cuda/blackwell/self_check.hpp"

#include <array>

#include "backends/reference/reference.hpp"
#include "device/platform.hpp"
#include "device/transfer.hpp"
#include "fail.hpp"
#include "moe4/random.hpp"
#include "tuning/workload.hpp"

namespace moe4::cuda::blackwell {
namespace {

constexpr int kTokens = 140;
constexpr int kTopK = 2;
constexpr std::array kExperts{0, 1, 2, 3};

/// The order of a sum may flip an FP4 code, which moves that token by several percent.
constexpr Errors kBounds{0.02, 0.25};

/// Expert 0 gets more than a tile of tokens, 1 none, 2 one, and 3 half of the rest.
int32_t expert_of(int slot) {
  if (slot % kTopK == 0) return 0;
  return slot == 1 ? 2 : slot % (2 * kTopK) == 1 ? 3 : -1;
}

/// In host memory that `keep` then owns.
Matrix result_of(const Backend& backend, const LayerWeights& layer, const DeviceInfo& info,
                 Stream stream, std::vector<Memory>& keep) {
  const LayerSpec& spec = layer.spec;
  const Problem problem{spec, spec.experts, Precision::fp4, info};
  const Device device = info.device;
  const auto take_dirty = [&](size_t bytes) {
    std::byte* memory = keep.emplace_back(allocate(bytes, device)).get();
    platform(device.kind).fill(memory, 0xFF, bytes, device.index, stream);
    return memory;
  };
  const auto upload = [&](const void* values, DType dtype, int columns) {
    const size_t bytes = size_of(dtype) * kTokens * columns;
    std::byte* memory = take_dirty(bytes);
    copy(memory, device, values, {}, bytes, stream);
    return Matrix::dense(memory, dtype, kTokens, columns, device);
  };

  std::vector<int32_t> ids;
  while (std::ssize(ids) < int64_t{kTokens} * kTopK) {
    ids.push_back(expert_of(static_cast<int>(ids.size())));
  }
  const std::vector<float> weights(ids.size(), 0.5F);
  std::byte* packed = take_dirty(spec.experts * backend.expert_bytes(problem));
  backend.pack(problem, layer.expert, kExperts, packed, stream);
  const Job job{
      .packed = packed,
      .slots = {.tokens = kTokens,
                .top_k = kTopK,
                .experts = spec.experts,
                .local_experts = spec.experts,
                .ids = upload(ids.data(), DType::i32, kTopK),
                .weights = upload(weights.data(), DType::f32, kTopK)},
      .x = upload(random_tokens(kTokens, spec.hidden, keep).data, DType::bf16, spec.hidden),
      .out = Matrix::dense(take_dirty(sizeof(uint16_t) * kTokens * spec.hidden), DType::bf16,
                           kTokens, spec.hidden, device),
      .scratch = take_dirty(backend.scratch_bytes(problem, kTokens)),
      .stream = stream};
  backend.run(problem, backend.tactics(problem).front(), job);
  return on_host(job.out, keep, stream);
}

}  // namespace

Errors self_check(const Backend& backend, Format format, DeviceInfo device, Stream stream) {
  // No size is whole tiles, and each block gets tiles of several groups.
  const LayerWeights layer = random_weights({.format = format,
                                             .experts = kExperts.size(),
                                             .top_k = kTopK,
                                             .hidden = 544,
                                             .intermediate = 288,
                                             .has_bias = true});
  device.multiprocessors = std::min(device.multiprocessors, 3);
  std::vector<Memory> keep;
  Comparison comparison;
  comparison.add(result_of(backend, layer, device, stream, keep),
                 result_of(reference_backend(), layer, describe({}), nullptr, keep));
  const Errors errors = comparison.errors();
  if (errors.within(kBounds)) return errors;
  fail(ErrorKind::unsupported,
       "{} failed its {} self-check on {}: it is {:.1f}% from the reference and {:.1f}% on the "
       "worst token, but may be {:g}% and {:g}%. Use bf16 activations, and please report this",
       backend.name(), to_string(format), device.name, 100 * errors.batch, 100 * errors.token,
       100 * kBounds.batch, 100 * kBounds.token);
}

}  // namespace moe4::cuda::blackwell
