// Activations as 16-bit integers with a scale for each block, which AVX2 multiplies faster than
// floats.
//
// Rounding costs each value about 1 / 28,000 of its block's peak. Where the peak is an outlier that
// the weights ignore, that would be too much, so such a block keeps BF16 values instead.

using IntegerTag = hn::RebindToSigned<WordTag>;
constexpr IntegerTag kIntegers;
constexpr hn::Repartition<int16_t, FloatTag> kShorts;

/// What takes the place of one slot's chunk of floats.
struct FixedPointChunk {
  static constexpr int kPairs = kChunkWords / 2;
  static constexpr int kMostBlocks = kChunkWords / block_size(Format::nvfp4);

  std::array<Word, kPairs> pairs;
  std::array<float, kMostBlocks> scales;  ///< 0 for a block whose pairs are BF16.
  uint32_t outliers;                      ///< A bit for each such block.
  std::array<Word, kChunkWords - kPairs - kMostBlocks - 1> unused;
};

/// For tokens: at least half of a block must be near its peak.
struct MostAreNearThePeak {
  template <int kBlock>
  HWY_INLINE bool holds(const float* values, int /*column*/, float peak) const {
    size_t near = 0;
    for (int i = 0; i < kBlock; i += kLanes) {
      const Floats sizes = hn::Abs(hn::Load(kFloats, values + i));
      near += hn::CountTrue(kFloats, hn::Ge(sizes, hn::Set(kFloats, peak / 64)));
    }
    return near >= kBlock / 2;
  }
};

/// For the intermediate, which is too sparse for that. No activation follows its product, so it is
/// enough that the weights feel a value near the peak: the loss is then at most 0.32% of that.
struct ThePeakIsFelt {
  const uint8_t* influence;

  template <int kBlock>
  HWY_INLINE bool holds(const float* values, int column, float peak) const {
    Floats effects = hn::Zero(kFloats);
    for (int i = 0; i < kBlock; i += kLanes) {
      const auto bytes = hn::LoadU(hn::Rebind<uint8_t, IntegerTag>(), influence + column + i);
      const Floats shares = hn::ConvertTo(kFloats, hn::PromoteTo(kIntegers, bytes));
      effects = hn::Max(effects, hn::Mul(hn::Abs(hn::Load(kFloats, values + i)), shares));
    }
    return hn::ReduceMax(kFloats, effects) >= peak / 16 * kFullInfluence;
  }
};

/// Compared as integers, a NaN is the largest.
template <int kBlock>
HWY_INLINE float peak_of(const float* values) {
  Words peaks = hn::Zero(kWords);
  for (int i = 0; i < kBlock; i += kLanes) {
    peaks = hn::Max(peaks, hn::BitCast(kWords, hn::Abs(hn::Load(kFloats, values + i))));
  }
  return std::bit_cast<float>(hn::ReduceMax(kWords, peaks));
}

/// Returns the scale, which brings the peak to 14 bits: more could overflow the block's sum.
template <int kBlock, class Rule>
HWY_INLINE float encode_block(const float* values, int column, Rule rule, int16_t* to) {
  const float peak = peak_of<kBlock>(values);
  const float octave = std::bit_cast<float>(std::bit_cast<Word>(peak) & 0x7F800000);
  const float scale = peak == 0 ? 1 : octave * 0x1p-13F;
  if (!std::isnormal(scale) || !rule.template holds<kBlock>(values, column, peak)) {
    for (int i = 0; i < kBlock; i += kLanes) {
      store_narrow<hwy::bfloat16_t>(hn::Load(kFloats, values + i), to + i);
    }
    return 0;
  }
  const auto rounded = [&](int64_t i) MOE4_LAMBDA {
    return hn::NearestInt(hn::Mul(hn::Load(kFloats, values + i), hn::Set(kFloats, 1 / scale)));
  };
  for (int64_t i = 0; i < kBlock; i += 2 * kLanes) {
    hn::StoreU(hn::OrderedDemote2To(kShorts, rounded(i), rounded(i + kLanes)), kShorts, to + i);
  }
  return scale;
}

template <int kBlock, class Rule>
void encode_slot(const Operands& operands, const Team& team, int member, int columns, Rule rule) {
  for (int first = 0; first < columns; first += kChunkWords) {
    Word* words = word_of<Fp32Arithmetic>(operands, team, member, first);
    FixedPointChunk chunk;
    chunk.outliers = 0;
    for (int offset = 0; offset < std::min(kChunkWords, columns - first); offset += kBlock) {
      const float scale = chunk.scales[offset / kBlock] =
          encode_block<kBlock>(reinterpret_cast<const float*>(words) + offset, first + offset, rule,
                               reinterpret_cast<int16_t*>(chunk.pairs.data()) + offset);
      if (scale == 0) chunk.outliers |= 1U << offset / kBlock;
    }
    std::memcpy(words, &chunk, offsetof(FixedPointChunk, unused));
  }
}

template <class Rule>
void encode_slot(Format format, const Operands& operands, const Team& team, int member, int columns,
                 Rule rule) {
  if (format == Format::mxfp4) {
    encode_slot<block_size(Format::mxfp4)>(operands, team, member, columns, rule);
  } else {
    encode_slot<block_size(Format::nvfp4)>(operands, team, member, columns, rule);
  }
}

void gather_fixed_point(const Wave& wave, const Team& team, int member) {
  gather<Fp32Arithmetic>(wave, team, member);
  encode_slot(wave.spec.format, wave.work.inputs, team, member, wave.layout.gate_up.columns,
              MostAreNearThePeak{});
}

void encode_hidden(const Wave& wave, const Team& team, int member) {
  const std::byte* influence = wave.expert_of(team) + wave.layout.influence_offset();
  encode_slot(wave.spec.format, wave.work.hidden, team, member, wave.layout.down.columns,
              ThePeakIsFelt{reinterpret_cast<const uint8_t*>(influence)});
}
