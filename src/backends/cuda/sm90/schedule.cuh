// The order in which the Hopper kernel's blocks take their work.
#pragma once

#include "backends/cuda/sm90/hopper.cuh"
#include "backends/cuda/sm90/tiles.hpp"

namespace moe4::cuda::sm90 {

/// A tile's down items come `lag` tiles after its up items: late enough that they seldom wait, and
/// soon enough that the intermediate is still in L2.
template <int kItemSlabs>
class Schedule {
 public:
  __device__ explicit Schedule(const TileParameters& p)
      : tiles_(p.call.scratch.counters->tile_count),
        lag_(min(p.lag, tiles_)),
        ups_(p.products == Products::down ? 0 : ceil_div(p.call.layout.up.slabs, kItemSlabs)),
        downs_(p.products == Products::up ? 0 : ceil_div(p.call.layout.down.slabs, kItemSlabs)),
        whole_items_(max(0, tiles_ * (ups_ + downs_) - p.split_items)),
        part_slabs_(p.part_slabs) {}

  /// The slabs may reach, or even start, past the matrix's last.
  struct Entry {
    int tile;
    int first_slab;
    bool down;
    int slabs = kItemSlabs;
  };

  /// An entry with no slabs once the tickets have run out.
  __device__ Entry operator[](int ticket) const {
    if (ticket < whole_items_) return item(ticket);
    const int parts = kItemSlabs / part_slabs_;
    const int index = whole_items_ + (ticket - whole_items_) / parts;
    if (index >= tiles_ * (ups_ + downs_)) return {.slabs = 0};
    Entry part = item(index);
    part.first_slab += (ticket - whole_items_) % parts * part_slabs_;
    part.slabs = part_slabs_;
    return part;
  }

 private:
  __device__ Entry item(int index) const {
    if (index < lag_ * ups_) return {index / ups_, index % ups_ * kItemSlabs, false};
    index -= lag_ * ups_;
    const int both = ups_ + downs_;
    if (index < (tiles_ - lag_) * both) {
      const int place = index % both;
      return place < ups_ ? Entry{lag_ + index / both, place * kItemSlabs, false}
                          : Entry{index / both, (place - ups_) * kItemSlabs, true};
    }
    index -= (tiles_ - lag_) * both;
    return {tiles_ - lag_ + index / downs_, index % downs_ * kItemSlabs, true};
  }

  int tiles_;
  int lag_;
  int ups_;
  int downs_;
  int whole_items_;
  int part_slabs_;
};

}  // namespace moe4::cuda::sm90
