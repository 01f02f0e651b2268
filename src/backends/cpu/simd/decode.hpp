// From packed codes to scaled weights, which are exact in either arithmetic.
//
// An arithmetic has kWordColumns, a Decoder for one block of one vector of rows, multiply_add, and
// store, which writes a vector of activations as words.

using ByteTag = hn::Repartition<uint8_t, FloatTag>;
constexpr ByteTag kBytes;

template <class T, size_t kSize, class Entry>
constexpr std::array<T, kSize> make_table(Entry entry) {
  std::array<T, kSize> table{};
  for (size_t i = 0; i < kSize; ++i) table[i] = static_cast<T>(entry(static_cast<int>(i)));
  return table;
}

/// Twice the value of an E2M1 code, so an integer.
constexpr int twice_e2m1(int code) {
  const int exponent = code >> 1 & 3;
  const int magnitude = exponent == 0 ? code & 1 : (2 | (code & 1)) << (exponent - 1);
  return (code & 8) != 0 ? -magnitude : magnitude;
}

/// One of each byte's two codes, as a signed byte of twice its value.
HWY_INLINE Words doubled_codes(Words codes, bool high_nibbles) {
  static constexpr auto kValues = make_table<uint8_t, 16>(twice_e2m1);
  const auto bytes = hn::BitCast(kBytes, high_nibbles ? hn::ShiftRight<4>(codes) : codes);
  return hn::BitCast(kWords, hn::TableLookupBytes(hn::LoadDup128(kBytes, kValues.data()),
                                                  hn::And(bytes, hn::Set(kBytes, 0xF))));
}

/// A vector of rows' scales for one block, relative to their factors, times a power of two.
template <Format kFormat>
HWY_INLINE Floats block_scales(const uint8_t* drops, float unit) {
  const Words drop = hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<uint8_t, WordTag>(), drops));
  const Words top = hn::Set(kWords, std::bit_cast<Word>(unit));
  return hn::BitCast(kFloats, hn::Sub(top, hn::ShiftLeft<16 + kDropShift<kFormat>>(drop)));
}

/// FP32 multiply-adds, which every instruction set has.
struct Fp32Arithmetic {
  static constexpr int kWordColumns = 1;

  template <Format kFormat>
  class Decoder {
   public:
    HWY_INLINE void start_block(const uint8_t* drops) {
      // A doubled code in a lane's top byte is 2^25 times too large.
      scale_ = block_scales<kFormat>(drops, 0x1p-25F);
    }

    [[nodiscard]] HWY_INLINE Words word(Words codes, int column) const {
      const int nibble = column / 2 + column % 2 * 4;
      const Words values = doubled_codes(codes, /*high_nibbles=*/nibble % 2 != 0);
      const auto integers = hn::BitCast(hn::RebindToSigned<WordTag>(), at_top(values, nibble / 2));
      return hn::BitCast(kWords, hn::Mul(hn::ConvertTo(kFloats, integers), scale_));
    }

   private:
    /// One byte of each lane, moved to the lane's top, with zeros below it.
    static HWY_INLINE Words at_top(Words values, int byte) {
      static constexpr auto kSources =
          make_table<uint8_t, 64>([](int i) { return i % 4 == 3 ? i % 16 - 3 + i / 16 : 0x80; });
      if (byte == 0) return hn::ShiftLeft<24>(values);
      if (byte == 3) return hn::And(values, hn::Set(kWords, 0xFF000000));
      const auto sources = hn::LoadDup128(kBytes, kSources.data() + ptrdiff_t{16} * byte);
      return hn::BitCast(kWords, hn::TableLookupBytesOr0(hn::BitCast(kBytes, values), sources));
    }

    Floats scale_;
  };

  static HWY_INLINE Floats multiply_add(Words weights, Words activations, Floats sums) {
    return hn::MulAdd(hn::BitCast(kFloats, weights), hn::BitCast(kFloats, activations), sums);
  }

  static HWY_INLINE void store(Floats values, Word* to) {
    hn::Store(hn::BitCast(kWords, values), kWords, to);
  }
};

#if HWY_TARGET == HWY_AVX3_ZEN4

/// Dot products of BF16 pairs. A weight is a table's entry less the block's drop, in integer
/// arithmetic that stops at zero, so that a zero stays one.
struct Bf16Arithmetic {
  static constexpr int kWordColumns = 2;

  template <Format kFormat>
  class Decoder {
   public:
    HWY_INLINE void start_block(const uint8_t* drops) {
      static constexpr auto kSources =
          make_table<uint8_t, 64>([](int i) { return i % 2 == 0 ? i / 4 : 0x80; });
      const Halves drop =
          hn::BitCast(kHalves, hn::TableLookupBytesOr0(hn::LoadDup128(kBytes, drops),
                                                       hn::LoadU(kBytes, kSources.data())));
      drop_ = hn::ShiftLeft<kDropShift<kFormat>>(drop);
      if constexpr (kFormat == Format::nvfp4) mask_ = look_up(kMasks, drop);
    }

    [[nodiscard]] HWY_INLINE Words word(Words codes, int pair) const {
      Halves values = look_up(kValues, hn::BitCast(kHalves, hn::ShiftRightSame(codes, 4 * pair)));
      if constexpr (kFormat == Format::nvfp4) values = hn::And(values, mask_);
      return hn::BitCast(kWords, hn::SaturatedSub(values, drop_));
    }

   private:
    using HalfTag = hn::Repartition<uint16_t, FloatTag>;
    using Halves = hn::Vec<HalfTag>;
    using Table = std::array<uint16_t, 32>;
    static constexpr HalfTag kHalves{};

    // Adding the bits of two numbers multiplies them only if one is a power of two. For a code of
    // 1.5, 3 or 6 and an E4M3 scale, the sum falls short by less than 64, and by an amount that
    // depends only on the scale's mantissa. So those codes' entries have their low six bits set,
    // and a mask chosen by the drop leaves just that amount.
    static constexpr int kHalfMantissa = 0x40;
    static constexpr Table kValues = make_table<uint16_t, 32>([](int index) {
      const auto bits = std::bit_cast<uint32_t>(static_cast<float>(twice_e2m1(index)) / 2) >> 16;
      return kFormat == Format::nvfp4 && (bits & kHalfMantissa) != 0 ? bits | 0x3F : bits;
    });
    static constexpr Table kMasks = make_table<uint16_t, 32>([](int drop) {
      const uint32_t scale = std::bit_cast<uint32_t>(1.0F) - (drop << (16 + kDropShift<kFormat>));
      const auto product = std::bit_cast<uint32_t>(1.5F * std::bit_cast<float>(scale));
      return 0xFFC0 | (((product - scale) >> 16) - kHalfMantissa);
    });

    /// The instruction reads only five bits of each index, so the codes need no masking.
    static HWY_INLINE Halves look_up(const Table& table, Halves indices) {
      return hn::TableLookupLanes(hn::LoadU(kHalves, table.data()),
                                  hn::Indices512<uint16_t>{indices.raw});
    }

    Halves drop_;
    Halves mask_;
  };

  static HWY_INLINE Floats multiply_add(Words weights, Words activations, Floats sums) {
    const hn::Repartition<hwy::bfloat16_t, FloatTag> pairs;
    Floats unused = hn::Zero(kFloats);
    return hn::ReorderWidenMulAccumulate(kFloats, hn::BitCast(pairs, weights),
                                         hn::BitCast(pairs, activations), sums, unused);
  }

  static HWY_INLINE void store(Floats values, Word* to) {
    store_narrow<hwy::bfloat16_t>(values, to);
  }
};

#endif

/// Fetches weights a page ahead of their use: the hardware's prefetcher stops at each page's end.
struct NextPage {
  static constexpr int kBytes = 4096;

  static HWY_INLINE void fetch(const void* current) {
    hwy::Prefetch(static_cast<const uint8_t*>(current) + kBytes);
  }
};

/// Decodes kVectors vectors of rows, from `first_row` on, over `columns` of a panel's blocks.
/// Calls visit(word, vector, weights), for each vector in the order of its words.
template <class Arithmetic, Format kFormat, int kVectors, class Ahead, class Visit>
HWY_INLINE void decode(const uint8_t* block, int first_row, int columns, Visit visit) {
  constexpr int kGroupWords = kGroupColumns / Arithmetic::kWordColumns;
  constexpr int kGroups = block_size(kFormat) / kGroupColumns;
  constexpr int kRows = kVectors * kLanes;
  const int words = columns / Arithmetic::kWordColumns;
  for (int64_t word = 0; word < words;) {
    std::array<typename Arithmetic::template Decoder<kFormat>, kVectors> decoders;
    MOE4_UNROLL
    for (int v = 0; v < kVectors; ++v) decoders[v].start_block(block + first_row + v * kLanes);
    Ahead::fetch(block);
    block += kPanelRows;
    HWY_UNROLL(1)
    for (int group = 0; group < kGroups; ++group) {
      const Word* codes = reinterpret_cast<const Word*>(block) + first_row;
      MOE4_UNROLL
      for (int row = 0; row < kRows; row += 16) Ahead::fetch(codes + row);
      MOE4_UNROLL
      for (int i = 0; i < kGroupWords; ++i) {
        MOE4_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          visit(word + i, v, decoders[v].word(hn::Load(kWords, codes + v * kLanes), i));
        }
      }
      block += kGroupBytes;
      word += kGroupWords;
    }
  }
}
