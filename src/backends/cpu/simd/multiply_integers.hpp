// One panel times one team's fixed-point activations. A block's products are summed exactly, as
// integers, and only then scaled.

/// One block's sums of kVectors vectors of rows for kSlots slots.
template <int kVectors, int kSlots>
class BlockSums {
 public:
  HWY_INLINE void add(int vector, int slot, Words weights, Words activations, bool first) {
    Integers& sum = sums_[slot * kVectors + vector];
    const Integers products = hn::WidenMulPairwiseAdd(kIntegers, hn::BitCast(kShorts, weights),
                                                      hn::BitCast(kShorts, activations));
    sum = first ? products : hn::Add(sum, products);
    asm("" : "+x"(sum.raw));  // Otherwise GCC reorders the additions, and runs out of registers.
  }

  /// `totals` is [slots][kPanelRows], from this tile's first slot and row.
  template <class RowScales>
  HWY_INLINE void scale_into(float* totals, const FixedPointChunk* slots, int64_t block,
                             RowScales row_scales) const {
    MOE4_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      const Floats row_scale = row_scales(v);
      MOE4_UNROLL
      for (int64_t slot = 0; slot < kSlots; ++slot) {
        const Floats sum = hn::Mul(hn::ConvertTo(kFloats, sums_[slot * kVectors + v]),
                                   hn::Set(kFloats, slots[slot].scales[block]));
        float* total = totals + slot * kPanelRows + v * kLanes;
        hn::Store(hn::MulAdd(sum, row_scale, hn::Load(kFloats, total)), kFloats, total);
      }
    }
  }

 private:
  using Integers = hn::Vec<IntegerTag>;

  Integers sums_[kVectors * kSlots];  // NOLINT(*-avoid-c-arrays): std::array loses their alignment.
};

/// Slots lead and follow as in VectorMultiplier. Then each adds its outliers, in FP32.
class IntegerMultiplier {
 public:
  using Arithmetic = Fp32Arithmetic;  ///< Of the activations until they are encoded.

  explicit IntegerMultiplier(int /*slots*/) {}

  template <Format kFormat>
  void multiply(const Product& product) {
    std::fill_n(product.sums, product.slots * kPanelRows, 0.0F);
    const int leading = leading_slots(product.slots);
    const auto lead = lead_for<IntegerMultiplier, kFormat>(product.slots, kTileIndices);
    for_each_chunk<Arithmetic, kFormat>(
        product, [&](const Product& chunk, bool /*first*/) HWY_ATTR {
          lead(chunk, decoded_);
          for (int slot = leading; slot < chunk.slots; slot += kTileSlots) {
            follow<kFormat>(chunk, slot);
          }
          for (int slot = 0; slot < chunk.slots; ++slot) {
            for (uint32_t left = slots_of(chunk)[slot].outliers; left != 0; left &= left - 1) {
              add_outlier<kFormat>(chunk, slot, std::countr_zero(left));
            }
          }
        });
  }

  /// A chunk's weights, apart from their scales.
  struct alignas(64) DecodedBlocks {
    std::array<std::array<Word, kPanelRows>, FixedPointChunk::kPairs> pairs;
    std::array<std::array<float, kPanelRows>, FixedPointChunk::kMostBlocks> scales;
  };

  template <Format kFormat, bool kKeep, int kSlots>
  static void lead(const Product& given, DecodedBlocks& decoded) {
    const Product chunk = given;  // A copy, which the stores cannot change.
    // As many sums as leave registers for the decoding.
    constexpr int kVectors = kSlots == 1 ? 8 : kSlots <= 3 ? 2 : 1;
    for_each_tile<kFormat, kVectors>(chunk, [&](int64_t block, int64_t row) MOE4_LAMBDA {
      const uint8_t* drops = chunk.blocks + block * block_bytes(kFormat);
      BlockSums<kVectors, kSlots> sums;
      decode_block<kFormat, kVectors>(drops, row, [&](int pair, int v, Words weights) MOE4_LAMBDA {
        const int64_t index = block * kBlockPairs<kFormat> + pair;
        if constexpr (kKeep) hn::Store(weights, kWords, &decoded.pairs[index][row + v * kLanes]);
        MOE4_UNROLL
        for (int slot = 0; slot < kSlots; ++slot) {
          sums.add(v, slot, weights, hn::Set(kWords, slots_of(chunk)[slot].pairs[index]),
                   pair == 0);
        }
      });
      sums.scale_into(chunk.sums + row, slots_of(chunk), block, [&](int64_t v) MOE4_LAMBDA {
        const Floats scales = block_scales<kFormat>(drops + row + v * kLanes, kWeightUnit);
        if constexpr (kKeep) hn::Store(scales, kFloats, &decoded.scales[block][row + v * kLanes]);
        return scales;
      });
    });
  }

 private:
  static constexpr float kWeightUnit = 0x1p-9F;  ///< A doubled code is in its integer's high byte.

  template <Format kFormat>
  static constexpr int kBlockPairs = block_size(kFormat) / 2;

  static HWY_INLINE const FixedPointChunk* slots_of(const Product& chunk) {
    return reinterpret_cast<const FixedPointChunk*>(chunk.activations);
  }

  /// Calls visit(block, first row) for each of a chunk's blocks and runs of kVectors vectors.
  template <Format kFormat, int kVectors, class Visit>
  static HWY_INLINE void for_each_tile(const Product& chunk, Visit visit) {
    for (int64_t block = 0; block < chunk.columns / block_size(kFormat); ++block) {
      HWY_UNROLL(1)
      for (int64_t row = 0; row < kPanelRows; row += kVectors * kLanes) visit(block, row);
    }
  }

  /// Calls visit(pair of columns, vector, weights), with each vector's pair 0 first.
  template <Format kFormat, int kVectors, class Visit>
  static HWY_INLINE void decode_block(const uint8_t* block, int64_t row, Visit visit) {
    const hn::Repartition<uint16_t, FloatTag> halves;
    if (row == 0) NextPage::fetch(block);
    const Word* codes = reinterpret_cast<const Word*>(block + kPanelRows) + row;
    MOE4_UNROLL
    for (int pair = 0; pair < kBlockPairs<kFormat>;
         pair += kGroupColumns / 2, codes += kPanelRows) {
      MOE4_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v % 2 == 0) NextPage::fetch(codes + v * kLanes);
        const Words loaded = hn::Load(kWords, codes + v * kLanes);
        MOE4_UNROLL
        for (int nibble = 0; nibble < 2; ++nibble) {
          const auto bytes = hn::BitCast(halves, doubled_codes(loaded, nibble == 1));
          visit(pair + nibble, v, hn::BitCast(kWords, hn::ShiftLeft<8>(bytes)));
          visit(pair + nibble + 2, v, hn::BitCast(kWords, hn::And(bytes, hn::Set(halves, 0xFF00))));
        }
      }
    }
  }

  template <Format kFormat>
  HWY_NOINLINE void follow(const Product& given, int64_t first_slot) const {
    const Product chunk = given;
    const FixedPointChunk* slots = slots_of(chunk) + first_slot;
    for_each_tile<kFormat, 2>(chunk, [&](int64_t block, int64_t row) MOE4_LAMBDA {
      BlockSums<2, kTileSlots> sums;
      const auto add = [&](int64_t pair, bool first) MOE4_LAMBDA {
        const int64_t index = block * kBlockPairs<kFormat> + pair;
        Words low = hn::Load(kWords, &decoded_.pairs[index][row]);
        Words high = hn::Load(kWords, &decoded_.pairs[index][row + kLanes]);
        asm("" : "+x"(low.raw), "+x"(high.raw));  // Otherwise GCC loads them for each slot.
        MOE4_UNROLL
        for (int slot = 0; slot < kTileSlots; ++slot) {
          const Words activations = hn::Set(kWords, slots[slot].pairs[index]);
          sums.add(0, slot, low, activations, first);
          sums.add(1, slot, high, activations, first);
        }
      };
      add(0, true);
      HWY_UNROLL(1)
      for (int pair = 1; pair < kBlockPairs<kFormat>; ++pair) add(pair, false);
      sums.scale_into(chunk.sums + first_slot * kPanelRows + row, slots, block,
                      [&](int64_t v) MOE4_LAMBDA {
                        return hn::Load(kFloats, &decoded_.scales[block][row + v * kLanes]);
                      });
    });
  }

  template <Format kFormat>
  static HWY_NOINLINE void add_outlier(const Product& chunk, int64_t slot, int64_t block) {
    constexpr int kVectors = 4;
    const Word* pairs = &slots_of(chunk)[slot].pairs[block * kBlockPairs<kFormat>];
    for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
      Tile<Fp32Arithmetic, kVectors, 1> tile(chunk.sums + slot * kPanelRows + row, false);
      decode<Fp32Arithmetic, kFormat, kVectors, NextPage>(
          chunk.blocks + block * block_bytes(kFormat), row, block_size(kFormat),
          [&](int64_t column, int v, Words weights) MOE4_LAMBDA {
            const Word pair = pairs[column / 2];
            tile.add(v, 0, weights,
                     hn::Set(kWords, column % 2 == 0 ? pair << 16 : pair & 0xFFFF0000));
          });
      tile.store();
    }
  }

  DecodedBlocks decoded_;
};
