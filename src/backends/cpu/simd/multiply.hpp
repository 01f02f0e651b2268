// One panel times one team's activations, in vector registers.

/// A panel's blocks, a team's activations, and where their product goes: [slots][kPanelRows].
struct Product {
  const uint8_t* blocks;
  int columns;
  const Word* activations;
  int slots;
  float* sums;
};

/// One chunk of a panel as the multiply-adds take it: [word][row]. It stays in the L1 cache.
struct alignas(64) DecodedChunk {
  std::array<Word, size_t{kChunkWords} * kPanelRows> words;

  Word* at(int64_t word, int64_t row) { return words.data() + word * kPanelRows + row; }
};

/// Calls body(chunk, first) for each chunk of a product's columns.
template <class Arithmetic, Format kFormat, class Body>
HWY_INLINE void for_each_chunk(Product product, Body body) {
  constexpr int kColumns = kChunkWords * Arithmetic::kWordColumns;
  const int columns = product.columns;
  for (int done = 0; done < columns; done += kColumns) {
    product.columns = std::min(kColumns, columns - done);
    body(product, done == 0);
    product.blocks += bytes_of_columns(kFormat, kColumns);
    product.activations += int64_t{product.slots} * kChunkWords;
  }
}

/// The sums of kVectors vectors of rows for kSlots slots.
template <class Arithmetic, int kVectors, int kSlots>
class Tile {
 public:
  HWY_INLINE Tile(float* home, bool from_zero) : home_(home) {
    MOE4_UNROLL
    for (int i = 0; i < kVectors * kSlots; ++i) {
      sums_[i] = from_zero ? hn::Zero(kFloats) : hn::Load(kFloats, address(i));
    }
  }

  HWY_INLINE void add(int vector, int slot, Words weights, Words activation) {
    Floats& sum = sums_[slot * kVectors + vector];
    sum = Arithmetic::multiply_add(weights, activation, sum);
  }

  HWY_INLINE void store() const {
    MOE4_UNROLL
    for (int i = 0; i < kVectors * kSlots; ++i) hn::Store(sums_[i], kFloats, address(i));
  }

 private:
  [[nodiscard]] HWY_INLINE float* address(int64_t i) const {
    return home_ + i / kVectors * kPanelRows + i % kVectors * kLanes;
  }

  float* home_;
  Floats sums_[kVectors * kSlots];  // NOLINT(*-avoid-c-arrays): std::array loses their alignment.
};

constexpr int kTileSlots = 6;
constexpr auto kTileIndices = std::make_integer_sequence<int, kTileSlots>();

/// How many of a team's slots fill no whole tile, or else the first tile's.
constexpr int leading_slots(int slots) { return (slots - 1) % kTileSlots + 1; }

/// The Multiplier's function for those slots.
template <class Multiplier, Format kFormat, int... kIndices>
auto lead_for(int slots, std::integer_sequence<int, kIndices...> /*indices*/) {
  static constexpr std::array kAlone{&Multiplier::template lead<kFormat, false, kIndices + 1>...};
  static constexpr std::array kFollowed{&Multiplier::template lead<kFormat, true, kIndices + 1>...};
  return (slots > kTileSlots ? kFollowed : kAlone)[leading_slots(slots) - 1];
}

/// The first few slots of a team multiply weights as they are decoded, which is all that a small
/// team needs. For a larger team the weights are kept, and the other slots take them in full tiles.
/// Either way a slot's sums take the same steps, so its bits do not depend on its team.
template <class ArithmeticType>
class VectorMultiplier {
 public:
  using Arithmetic = ArithmeticType;

  explicit VectorMultiplier(int /*slots*/) {}

  template <Format kFormat>
  void multiply(const Product& product) {
    const int leading = leading_slots(product.slots);
    const auto lead = lead_for<VectorMultiplier, kFormat>(product.slots, kTileIndices);
    // The followers' steps share out the fetching of a later chunk, so that nothing waits for it.
    constexpr int kChunkBytes = bytes_of_columns(kFormat, kChunkWords * Arithmetic::kWordColumns);
    const int tiles = (product.slots - leading) / kTileSlots * (kPanelRows / kTileRows);
    const int bytes_per_step = ceil_div(kChunkBytes, std::max(tiles, 1) * kChunkWords);
    for_each_chunk<Arithmetic, kFormat>(product, [&](const Product& chunk, bool first) HWY_ATTR {
      lead(chunk, first, decoded_);
      Prefetcher ahead{chunk.blocks + kChunkBytes + NextPage::kBytes, bytes_per_step};
      for (int slot = leading; slot < chunk.slots; slot += kTileSlots) {
        follow(chunk, first, slot, ahead);
      }
    });
  }

  template <Format kFormat, bool kKeep, int kSlots>
  static void lead(const Product& chunk, bool first, DecodedChunk& decoded) {
    // Fewer sums than this would wait for each other.
    constexpr int kVectors = kSlots == 1 ? 4 : kTileVectors;
    const Word* HWY_RESTRICT activations = chunk.activations;
    for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
      Tile<Arithmetic, kVectors, kSlots> tile(chunk.sums + row, first);
      decode<Arithmetic, kFormat, kVectors, NextPage>(
          chunk.blocks, row, chunk.columns, [&](int64_t word, int v, Words weights) MOE4_LAMBDA {
            if constexpr (kKeep) hn::Store(weights, kWords, decoded.at(word, row + v * kLanes));
            MOE4_UNROLL
            for (int64_t slot = 0; slot < kSlots; ++slot) {
              tile.add(v, slot, weights, hn::Set(kWords, activations[slot * kChunkWords + word]));
            }
          });
      tile.store();
    }
  }

 private:
  static constexpr int kTileVectors = HWY_REGISTERS / 8;
  static constexpr int kTileRows = kTileVectors * kLanes;

  struct Prefetcher {
    const uint8_t* next;
    int64_t bytes_per_step;

    HWY_INLINE void step() { hwy::Prefetch(std::exchange(next, next + bytes_per_step)); }
  };

  HWY_INLINE void follow(const Product& chunk, bool first, int64_t first_slot, Prefetcher& ahead) {
    const Word* activations = chunk.activations + first_slot * kChunkWords;
    for (int row = 0; row < kPanelRows; row += kTileRows) {
      Tile<Arithmetic, kTileVectors, kTileSlots> tile(chunk.sums + first_slot * kPanelRows + row,
                                                      first);
      for (int64_t word = 0; word < chunk.columns / Arithmetic::kWordColumns; ++word) {
        ahead.step();
        MOE4_UNROLL
        for (int64_t slot = 0; slot < kTileSlots; ++slot) {
          const Words activation = hn::Set(kWords, activations[slot * kChunkWords + word]);
          MOE4_UNROLL
          for (int v = 0; v < kTileVectors; ++v) {
            tile.add(v, slot, hn::Load(kWords, decoded_.at(word, row + v * kLanes)), activation);
          }
        }
      }
      tile.store();
    }
  }

  DecodedChunk decoded_;
};
