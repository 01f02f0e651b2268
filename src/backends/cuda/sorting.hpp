// Slots, sorted by expert and cut into tiles.
#pragma once

#include <algorithm>

#include "backends/backend.hpp"
#include "layer/arena.hpp"

namespace moe4::cuda {

/// Tensor cores take tokens this many at a time.
inline constexpr int kTokenGroup = 8;

/// A run of one expert's sorted slots.
struct alignas(16) TokenTile {
  int expert;
  int first_row;  ///< Among the sorted rows. A multiple of kTokenGroup.
  int tokens;
  int shared;  ///< Whether the expert has other tiles, which read the same weights.

  /// The rows that the tile takes up.
  [[nodiscard]] MOE4_HOST_DEVICE int width() const { return round_up(tokens, kTokenGroup); }
};

/// Where a slot was sorted to.
struct alignas(8) SlotPosition {
  int first_row;
  int16_t width;  ///< 0 for a slot with no local expert.
  int16_t index;
};

/// Counters for a call. The sort zeroes them, so scratch may hold anything on entry.
struct TileCounters {
  int tile_count;
  int next_ticket[3];
};

/// The most tiles that any routing can give.
inline int most_tiles(int64_t slots, int experts, int tile_tokens) {
  return static_cast<int>(std::min<int64_t>(slots, slots / tile_tokens + experts));
}

/// The most sorted rows that any routing can give.
inline int64_t most_rows(int64_t slots, int experts) {
  return slots + (kTokenGroup - 1) * std::min<int64_t>(slots, experts);
}

/// What the sort writes.
struct SortScratch {
  static constexpr int kMaxSorters = 64;

  TileCounters* counters;
  TokenTile* tiles;
  int* finished_slabs;      ///< For each tile, how many slabs of the up product are written.
  int* sorter_counts;       ///< [sorters, local experts]
  SlotPosition* positions;  ///< For each slot.
  int* row_slots;           ///< For each sorted row.

  SortScratch() = default;
  SortScratch(int64_t slots, int experts, int max_tiles, Arena& arena)
      : counters(arena.take<TileCounters>(1)),
        tiles(arena.take<TokenTile>(max_tiles)),
        finished_slabs(arena.take<int>(max_tiles)),
        sorter_counts(arena.take<int>(size_t{kMaxSorters} * experts)),
        positions(arena.take<SlotPosition>(slots)),
        row_slots(arena.take<int>(most_rows(slots, experts))) {}
};

/// Sorts the slots into tiles of at most `tile_tokens`.
void sort_slots(const Problem& problem, const Job& job, const SortScratch& scratch,
                int tile_tokens);

}  // namespace moe4::cuda
