// The router's product, in FP32.

float root_mean_square(const Matrix& input, int64_t token, float epsilon) {
  Floats squares = hn::Zero(kFloats);
  for (int64_t column = 0; column < input.columns; column += kLanes) {
    const Floats values = load_floats(input, token, column);
    squares = hn::MulAdd(values, values, squares);
  }
  return std::sqrt(hn::ReduceSum(kFloats, squares) / static_cast<float>(input.columns) + epsilon);
}

/// Each lane sums every kLanes-th column, so a logit takes the same steps in any batch.
template <int kTokens>
void multiply_router(const LayerSpec& spec, const RoutingJob& job, int64_t first_token,
                     int first_expert) {
  constexpr int kExperts = HWY_REGISTERS / 8;
  const PackedRouter& router = job.router;
  const Matrix input = job.input.input;
  const int64_t plane_size = int64_t{spec.experts} * router.padded_width;
  const int end = std::min(first_expert + kRouterExperts, spec.experts);
  for (int first = first_expert; first < end; first += kExperts) {
    const auto expert = [&](int64_t e) { return std::min<int64_t>(first + e, end - 1); };
    Floats sums[kTokens][kExperts];  // NOLINT(*-avoid-c-arrays): std::array loses their alignment.
    MOE4_UNROLL
    for (int i = 0; i < kTokens * kExperts; ++i)
      sums[i / kExperts][i % kExperts] = hn::Zero(kFloats);
    for (int64_t column = 0; column < input.columns; column += kLanes) {
      Floats values[kTokens];  // NOLINT(*-avoid-c-arrays)
      MOE4_UNROLL
      for (int t = 0; t < kTokens; ++t) values[t] = load_floats(input, first_token + t, column);
      MOE4_UNROLL
      for (int e = 0; e < kExperts; ++e) {
        const uint16_t* row = router.weight + expert(e) * router.padded_width + column;
        Floats weights = load_narrow<hwy::bfloat16_t>(row);
        for (int plane = 1; plane < router.planes; ++plane) {
          weights = hn::Add(weights, load_narrow<hwy::bfloat16_t>(row + plane * plane_size));
        }
        MOE4_UNROLL
        for (int t = 0; t < kTokens; ++t) sums[t][e] = hn::MulAdd(weights, values[t], sums[t][e]);
      }
    }
    MOE4_UNROLL
    for (int i = 0; i < kTokens * kExperts; ++i) {
      job.logits[(first_token + i / kExperts) * spec.experts + expert(i % kExperts)] =
          hn::ReduceSum(kFloats, sums[i / kExperts][i % kExperts]);
    }
  }
}

void logits(const LayerSpec& spec, const RoutingJob& job, int first_token, int first_expert) {
  static constexpr std::array kByTokens{multiply_router<1>, multiply_router<2>, multiply_router<3>,
                                        multiply_router<kRouterTokens>};
  const int tokens = std::min(kRouterTokens, job.tokens - first_token);
  kByTokens[tokens - 1](spec, job, first_token, first_expert);
  const float epsilon = spec.routing.rms_epsilon;
  for (int64_t token = first_token; token < first_token + tokens; ++token) {
    const float rms = epsilon > 0 ? root_mean_square(job.input.input, token, epsilon) : 1;
    for (int e = first_expert; e < std::min(first_expert + kRouterExperts, spec.experts); ++e) {
      float& logit = job.logits[token * spec.experts + e];
      logit = logit / rms + (job.router.logit_bias != nullptr ? job.router.logit_bias[e] : 0);
    }
  }
}
