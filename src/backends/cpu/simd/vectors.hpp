// Vectors of floats: moving them to and from a caller's matrices, and activating them.

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using WordTag = hn::ScalableTag<Word>;
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<WordTag>;
constexpr FloatTag kFloats;
constexpr WordTag kWords;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

template <class Narrow>
HWY_INLINE Floats load_narrow(const void* from) {
  return hn::PromoteTo(kFloats,
                       hn::LoadU(hn::Rebind<Narrow, FloatTag>(), static_cast<const Narrow*>(from)));
}

template <class Narrow>
HWY_INLINE void store_narrow(Floats values, void* to) {
  const hn::Rebind<Narrow, FloatTag> tag;
  hn::StoreU(hn::DemoteTo(tag, values), tag, static_cast<Narrow*>(to));
}

/// Zero past the end of the row.
HWY_NOINLINE Floats load_one_by_one(const Matrix& matrix, int64_t row, int64_t column) {
  std::array<float, kLanes> values{};
  for (int64_t i = 0; i < std::min(kLanes, matrix.columns - column); ++i) {
    values[i] = load_float(matrix, row, column + i);
  }
  return hn::LoadU(kFloats, values.data());
}

template <class T>
HWY_INLINE T* address_of(const Matrix& matrix, int64_t row, int64_t column) {
  return static_cast<T*>(matrix.data) + row * matrix.row_stride + column;
}

HWY_INLINE Floats load_floats(const Matrix& matrix, int64_t row, int64_t column) {
  if (matrix.column_stride != 1 || column + kLanes > matrix.columns) {
    return load_one_by_one(matrix, row, column);
  }
  if (matrix.dtype == DType::f32) return hn::LoadU(kFloats, address_of<float>(matrix, row, column));
  const uint16_t* from = address_of<uint16_t>(matrix, row, column);
  return matrix.dtype == DType::bf16 ? load_narrow<hwy::bfloat16_t>(from)
                                     : load_narrow<hwy::float16_t>(from);
}

HWY_INLINE void store_floats(Floats values, const Matrix& matrix, int64_t row, int64_t column) {
  // Without the instruction, Highway's conversion to FP16 does not keep a NaN.
  constexpr bool kConvertsToF16 = HWY_ARCH_ARM_A64 || HWY_TARGET <= HWY_AVX2;
  if (matrix.column_stride != 1 || (matrix.dtype == DType::f16 && !kConvertsToF16)) {
    std::array<float, kLanes> lanes;
    hn::StoreU(values, kFloats, lanes.data());
    for (int i = 0; i < kLanes; ++i) store_float(matrix, row, column + i, lanes[i]);
  } else if (matrix.dtype == DType::f32) {
    hn::StoreU(values, kFloats, address_of<float>(matrix, row, column));
  } else if (matrix.dtype == DType::bf16) {
    store_narrow<hwy::bfloat16_t>(values, address_of<uint16_t>(matrix, row, column));
  } else {
    store_narrow<hwy::float16_t>(values, address_of<uint16_t>(matrix, row, column));
  }
}

/// A vector as the `Real` of layer/activation.hpp. That code is compiled for no instruction set
/// until it is inlined here, so the lanes are an array, which every calling convention agrees on.
class Real {
 public:
  Real(Floats values) { hn::StoreU(values, kFloats, lanes_.data()); }
  Real(double value) : Real(hn::Set(kFloats, static_cast<float>(value))) {}
  [[nodiscard]] Floats operator*() const { return hn::LoadU(kFloats, lanes_.data()); }

 private:
  std::array<float, kLanes> lanes_;
};

inline Real operator-(const Real& a) { return hn::Neg(*a); }
inline Real operator+(const Real& a, const Real& b) { return hn::Add(*a, *b); }
inline Real operator*(const Real& a, const Real& b) { return hn::Mul(*a, *b); }
inline Real operator/(const Real& a, const Real& b) { return hn::Div(*a, *b); }

inline Real at_most(const Real& value, const Real& limit) {
  return hn::IfThenElse(hn::Gt(*value, *limit), *limit, *value);
}

inline Real at_least(const Real& value, const Real& limit) {
  return hn::IfThenElse(hn::Lt(*value, *limit), *limit, *value);
}

inline Real sigmoid(const Real& x) {
  const Real power = at_least(at_most(-x, 100), -100);  // Within the range of Highway's Exp.
  return 1 / (1 + Real(hn::Exp(kFloats, *power)));
}

inline Real tanh(const Real& x) { return hn::IfThenElse(hn::IsNaN(*x), *x, hn::Tanh(kFloats, *x)); }
