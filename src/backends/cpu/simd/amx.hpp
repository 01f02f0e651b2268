// One panel times one team's activations, on Intel's matrix unit. Highway has no operations for it,
// and GCC 12's intrinsics do not tell the compiler which memory they use.

/// Rows of every tile in memory are this far apart, be they activations, weights or sums.
constexpr int64_t kTileStride = kPanelRows * sizeof(Word);
static_assert(kChunkWords == kPanelRows);

template <int kTile>
HWY_INLINE void load_tile(const void* from) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(kTileStride), "i"(kTile)
               : "memory");
}

template <int kTile>
HWY_INLINE void store_tile(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(kTileStride), "i"(kTile) : "memory");
}

template <int kTile>
HWY_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kSums, int kActivations, int kWeights>
HWY_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kActivations),
               "i"(kWeights));
}

/// While four pages are read, fetches the next four into L2 side by side. A Xeon's core has too few
/// requests in flight on one page to stream at its best.
struct NextFourPages {
  static HWY_INLINE void fetch(const void* current) {
    constexpr uintptr_t kLine = 64;
    constexpr uintptr_t kPage = NextPage::kBytes;
    const uintptr_t offset = reinterpret_cast<uintptr_t>(current) % (4 * kPage);
    const uint8_t* next = static_cast<const uint8_t*>(current) - offset + 4 * kPage;
    __builtin_prefetch(next + offset / kLine % 4 * kPage + offset / kLine / 4 * kLine, 0, 2);
  }
};

/// Tiles 0 to 3 hold the sums of up to 16 slots over the whole panel, tile 4 their activations, and
/// tiles 5 to 7 take turns with the weights. Even one slot goes this way, to keep its bits.
class AmxMultiplier {
 public:
  using Arithmetic = Bf16Arithmetic;

  explicit AmxMultiplier(int slots) : tile_slots_(ceil_div(slots, ceil_div(slots, kTileRows))) {
    struct alignas(64) {
      uint8_t palette = 1;
      std::array<uint8_t, 15> reserved{};
      std::array<uint16_t, 16> row_bytes{};
      std::array<uint8_t, 16> rows{};
    } shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.row_bytes[tile] = kTileWords * sizeof(Word);
      shapes.rows[tile] = tile <= 4 ? tile_slots_ : kTileRows;
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }

  AmxMultiplier(const AmxMultiplier&) = delete;
  ~AmxMultiplier() { asm volatile("tilerelease"); }

  template <Format kFormat>
  void multiply(const Product& product) {
    // One tile of slots keeps its sums in place from chunk to chunk.
    const bool resident = product.slots == tile_slots_;
    for_each_chunk<Arithmetic, kFormat>(product, [&](const Product& chunk, bool first) HWY_ATTR {
      decode<Arithmetic, kFormat, kPanelRows / kLanes, NextFourPages>(
          chunk.blocks, 0, chunk.columns, [&](int64_t word, int v, Words weights) MOE4_LAMBDA {
            hn::Store(weights, kWords, decoded_.at(word, v * kLanes));
          });
      for (int64_t slot = 0; slot < chunk.slots; slot += tile_slots_) {
        float* sums = chunk.sums + slot * kPanelRows;
        if (first) {
          each_sum_tile([](auto tile) { zero_tile<tile>(); });
        } else if (!resident) {
          each_sum_tile([&](auto tile) { load_tile<tile>(sums + tile * kTileWords); });
        }
        add_chunk(chunk.activations + slot * kChunkWords, chunk.columns / Arithmetic::kWordColumns);
        if (!resident) store_sums(sums);
      }
    });
    if (resident) store_sums(product.sums);
  }

 private:
  static constexpr int kTileRows = 16;
  static constexpr int64_t kTileWords = 16;

  template <class Body>
  static HWY_INLINE void each_sum_tile(Body body) {
    body(std::integral_constant<int, 0>());
    body(std::integral_constant<int, 1>());
    body(std::integral_constant<int, 2>());
    body(std::integral_constant<int, 3>());
  }

  static HWY_INLINE void store_sums(float* sums) {
    each_sum_tile([&](auto tile) { store_tile<tile>(sums + tile * kTileWords); });
  }

  HWY_INLINE void add_chunk(const Word* activations, int words) {
    for (int64_t word = 0; word < words; word += kTileWords) {
      load_tile<4>(activations + word);
      each_sum_tile([&](auto tile) {
        constexpr int kWeights = 5 + tile % 3;
        load_tile<kWeights>(decoded_.at(word, tile * kTileWords));
        multiply_tiles<tile, 4, kWeights>();
      });
    }
  }

  int tile_slots_;
  DecodedChunk decoded_;
};
