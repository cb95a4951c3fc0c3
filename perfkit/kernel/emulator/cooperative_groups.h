// Cooperative groups for a block, and for lanes of one warp.
#pragma once

// A default argument that gives the caller's file and line.
#define PK_CALLER const char *file = __builtin_FILE(), int line = __builtin_LINE()

namespace cooperative_groups {

// The whole block, or the lanes of `mask`.
struct thread_group {
  unsigned mask;  // 0 for the block

  void sync() const { mask ? __syncwarp(mask) : __syncthreads(); }
  unsigned size() const { return mask ? __popc(mask) : blockDim.x * blockDim.y * blockDim.z; }
  unsigned num_threads() const { return size(); }
  unsigned thread_rank() const {
    if (mask) return __popc(mask & ((1u << emulator::lane()) - 1));
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  }
};

struct thread_block : thread_group {
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 group_dim() { return blockDim; }
  static dim3 dim_threads() { return blockDim; }
};

inline thread_block this_thread_block() { return {}; }

struct coalesced_group : thread_group {
  unsigned rank_in_parent = 0, groups_in_parent = 1;

  unsigned meta_group_rank() const { return rank_in_parent; }
  unsigned meta_group_size() const { return groups_in_parent; }

  template <typename Value> Value shfl(Value value, unsigned rank) const { return take(value, rank % size()); }
  template <typename Value> Value shfl_up(Value value, unsigned by) const { return take(value, thread_rank() - by); }
  template <typename Value> Value shfl_down(Value value, unsigned by) const { return take(value, thread_rank() + by); }
  template <typename Value> Value shfl_xor(Value value, unsigned by) const { return take(value, thread_rank() ^ by); }
  int any(int vote) const { return __any_sync(mask, vote); }
  int all(int vote) const { return __all_sync(mask, vote); }
  unsigned ballot(int vote) const { return by_rank(__ballot_sync(mask, vote)); }
  template <typename Value> unsigned match_any(Value value) const { return by_rank(__match_any_sync(mask, value)); }

  // -1 for a rank outside the group, which makes a shuffle keep the caller's own value.
  int lane_of(unsigned rank) const {
    for (unsigned rest = mask; rest; rest &= rest - 1)
      if (rank-- == 0) return __ffs(rest) - 1;
    return -1;
  }

 private:
  template <typename Value> Value take(Value value, unsigned rank) const {
    return emulator::shuffle(mask, value, lane_of(rank), 32);
  }

  unsigned by_rank(unsigned lanes) const {
    unsigned ranks = 0;
    for (unsigned rank = 0; rank < size(); rank++) ranks |= (lanes >> lane_of(rank) & 1) << rank;
    return ranks;
  }
};

inline coalesced_group coalesced_threads(int line = __builtin_LINE()) { return {{__activemask(line)}}; }

inline coalesced_group tiled_partition(const thread_group& parent, unsigned size, PK_CALLER) {
  if (size > 32) emulator::refuse(file, line, "a tile of more than 32 threads");
  unsigned index = parent.thread_rank() / size, first = index * size % 32, mask = 0;
  coalesced_group warp = {{parent.mask ? parent.mask : ~0u}};
  for (unsigned rank = first; rank < first + size && rank < warp.size(); rank++) mask |= 1u << warp.lane_of(rank);
  return {{mask}, index, (parent.size() + size - 1) / size};
}

template <unsigned Size, typename Parent = void> struct thread_block_tile : coalesced_group {
  thread_block_tile(const coalesced_group& lanes) : coalesced_group(lanes) {}
  static constexpr unsigned size() { return Size; }
  static constexpr unsigned num_threads() { return Size; }
};

template <unsigned Size, typename Parent>
thread_block_tile<Size, Parent> tiled_partition(const Parent& parent, PK_CALLER) {
  return tiled_partition(parent, Size, file, line);
}

template <unsigned MostThreads = 1024> struct block_tile_memory {};
template <unsigned MostThreads> thread_block this_thread_block(block_tile_memory<MostThreads>&) { return {}; }

inline thread_block_tile<1> this_thread() { return tiled_partition<1>(this_thread_block()); }

template <typename Value> coalesced_group labeled_partition(const coalesced_group& parent, Value label) {
  return {{__match_any_sync(parent.mask, label)}};
}
inline coalesced_group binary_partition(const coalesced_group& parent, bool side) {
  return {{__match_any_sync(parent.mask, side)}, side, 2};
}

// Blocks run one after another, so a grid can count its threads but cannot wait for them.
struct grid_group {
  static uint64_t num_blocks() { return uint64_t(gridDim.x) * gridDim.y * gridDim.z; }
  static uint64_t block_rank() { return (uint64_t(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
  static uint64_t size() { return num_blocks() * this_thread_block().size(); }
  static uint64_t num_threads() { return size(); }
  static uint64_t thread_rank() { return block_rank() * thread_block().size() + thread_block().thread_rank(); }
  static void sync(PK_CALLER) { emulator::refuse(file, line, "grid synchronization"); }
};

inline grid_group this_grid() { return {}; }
inline void sync(const grid_group& grid, PK_CALLER) { grid.sync(file, line); }
inline void sync(const thread_group& group) { group.sync(); }

#define PK_COMBINER(name, result) \
  template <typename Value> struct name { Value operator()(Value a, Value b) const { return result; } };
PK_COMBINER(plus, a + b)
PK_COMBINER(less, b < a ? b : a)
PK_COMBINER(greater, a < b ? b : a)
PK_COMBINER(bit_and, a & b)
PK_COMBINER(bit_or, a | b)
PK_COMBINER(bit_xor, a ^ b)

template <typename Value, typename Combine = plus<Value>>
Value inclusive_scan(const coalesced_group& group, Value value, Combine combine = {}) {
  for (unsigned distance = 1; distance < group.size(); distance *= 2) {
    Value earlier = group.shfl_up(value, distance);
    if (group.thread_rank() >= distance) value = combine(value, earlier);
  }
  return value;
}

template <typename Value, typename Combine = plus<Value>>
Value exclusive_scan(const coalesced_group& group, Value value, Combine combine = {}) {
  Value earlier = group.shfl_up(inclusive_scan(group, value, combine), 1);
  return group.thread_rank() ? earlier : Value{};
}

template <typename Value, typename Combine> Value reduce(const coalesced_group& group, Value value, Combine combine) {
  if (__popc(group.size()) > 1) return group.shfl(inclusive_scan(group, value, combine), group.size() - 1);
  for (unsigned distance = group.size() / 2; distance; distance /= 2)
    value = combine(value, group.shfl_xor(value, distance));
  return value;
}

}  // namespace cooperative_groups
