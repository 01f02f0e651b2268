// The activation functions, for every backend.
#pragma once

#include <cmath>
#include <type_traits>

#include "moe4/spec.hpp"
#include "portable.hpp"

namespace moe4 {

template <class Real>
MOE4_HOST_DEVICE Real sigmoid(Real x) {
#ifdef __CUDA_ARCH__
  // The intrinsics for these add range checks that a sigmoid does not need.
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * -1.44269504F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + result));
  return result;
#else
  return 1 / (1 + std::exp(-x));
#endif
}

/// Unlike fmin, keeps a NaN.
template <class Real>
MOE4_HOST_DEVICE Real at_most(Real value, Real limit) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
#else
  return value > limit ? limit : value;
#endif
}

template <class Real>
MOE4_HOST_DEVICE Real at_least(Real value, Real limit) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
#else
  return value < limit ? limit : value;
#endif
}

/// `gate` is ignored where the kind has none.
template <ActivationKind kKind, class Real>
MOE4_HOST_DEVICE Real activate(const Activation& activation, Real gate, Real up) {
  const Real alpha = activation.alpha;
  const Real beta = activation.beta;
  if constexpr (kKind == ActivationKind::swiglu) {
    const Real limit = activation.limit;
    gate = at_most(gate, limit);
    return gate * sigmoid(alpha * gate) * (at_least(at_most(up, limit), -limit) + beta);
  } else if constexpr (kKind == ActivationKind::geglu) {
    // (1 + tanh(z)) / 2 = sigmoid(2z), with z = sqrt(2 / pi) * (g + 0.044715 g^3).
    const Real twice_z = gate * (Real(1.5957691216057308) + Real(0.0713548162726) * gate * gate);
    return gate * sigmoid(twice_z) * up;
  } else if constexpr (kKind == ActivationKind::situ) {
    using std::tanh;
    return alpha * tanh(gate * (1 / alpha)) * sigmoid(gate) * beta * tanh(up * (1 / beta));
  } else {
    up = at_least(up, Real(0));
    return up * up;
  }
}

/// Calls body(kind) with the kind as a compile-time constant, so that a loop branches only once.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
MOE4_HOST_DEVICE auto with_activation_kind(ActivationKind kind, Body&& body) {
  using enum ActivationKind;
  if (kind == swiglu) return body(std::integral_constant<ActivationKind, swiglu>{});
  if (kind == geglu) return body(std::integral_constant<ActivationKind, geglu>{});
  if (kind == situ) return body(std::integral_constant<ActivationKind, situ>{});
  return body(std::integral_constant<ActivationKind, relu2>{});
}

template <class Real>
MOE4_HOST_DEVICE Real activate(const Activation& activation, Real gate, Real up) {
  return with_activation_kind(activation.kind, [&](auto kind) {
    return activate<decltype(kind)::value>(activation, gate, up);
  });
}

}  // namespace moe4
