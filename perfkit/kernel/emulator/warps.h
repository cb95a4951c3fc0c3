// Barriers, shuffles and votes.
#pragma once

constexpr int warpSize = 32;

inline void __syncthreads() { emulator::sync_block(); }
inline int __syncthreads_count(int vote) { return emulator::sync_block(vote); }
inline int __syncthreads_or(int vote) { return emulator::sync_block(vote) != 0; }
inline int __syncthreads_and(int vote) { return emulator::sync_block(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::sync_warp(mask, 0); }
inline unsigned __activemask(int line = __builtin_LINE()) { return emulator::active_lanes(line); }
inline void __nanosleep(unsigned) {}
[[noreturn]] inline void __trap() { emulator::fail("it called __trap()"); }

namespace emulator {

// `source` counts from the start of the caller's group of `width` lanes. Past its end, a lane keeps its own value.
template <typename T> T shuffle(unsigned mask, T value, int source, int width) {
  for (size_t start = 0; start < sizeof(T); start += 8) {
    uint64_t bits = 0;
    size_t bytes = sizeof(T) - start < 8 ? sizeof(T) - start : 8;
    memcpy(&bits, (char*)&value + start, bytes);
    const uint64_t* offered = sync_warp(mask, bits);
    if (source >= width) continue;
    bits = offered[lane() / width * width + source];
    if (bits == NO_OFFER) take_from_absent_lane();
    memcpy((char*)&value + start, &bits, bytes);
  }
  return value;
}

// Combines the 32-bit integers that the lanes of `mask` offer.
template <typename T, typename Combine> T reduce_integers(unsigned mask, T value, Combine combine) {
  const uint64_t* offered = sync_warp(mask, unsigned(value));
  for (int other = 0; other < 32; other++)
    if (other != lane() && offered[other] != NO_OFFER) value = combine(value, T(offered[other]));
  return value;
}

}  // namespace emulator

#define PK_SHUFFLE(name, source)                                                 \
  template <typename T>                                                          \
  PK_INLINED T name(unsigned mask, T value, int by, int width = 32) {            \
    [[maybe_unused]] int lane = emulator::lane() % width;                        \
    return emulator::shuffle(mask, value, source, width);                        \
  }
PK_SHUFFLE(__shfl_sync, by & (width - 1))
PK_SHUFFLE(__shfl_up_sync, lane < by ? lane : lane - by)
PK_SHUFFLE(__shfl_down_sync, lane + by)
PK_SHUFFLE(__shfl_xor_sync, (emulator::lane() ^ by) - (emulator::lane() - lane))  // which may be an earlier group's

#define PK_WARP_REDUCTION(name, result)                                             \
  template <typename T> T __reduce_##name##_sync(unsigned mask, T value) {          \
    return emulator::reduce_integers(mask, value, [](T a, T b) { return result; }); \
  }
PK_WARP_REDUCTION(add, emulator::sum(a, b))
PK_WARP_REDUCTION(min, min(a, b))
PK_WARP_REDUCTION(max, max(a, b))
PK_WARP_REDUCTION(and, a & b)
PK_WARP_REDUCTION(or, a | b)
PK_WARP_REDUCTION(xor, a ^ b)

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const uint64_t* offered = emulator::sync_warp(mask, vote != 0);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; lane++) votes |= unsigned(offered[lane] == 1) << lane;
  return votes & mask;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <typename T> unsigned __match_any_sync(unsigned mask, T value) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  unsigned same = __ballot_sync(mask, 1);
  const uint64_t* offered = emulator::sync_warp(mask, bits);
  for (int lane = 0; lane < 32; lane++) same &= ~(unsigned(offered[lane] != bits) << lane);
  return same;
}
