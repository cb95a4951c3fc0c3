// One tensor-core product by a warp: c[16 × 8] += a[16 × 16] · b[16 × 8]. It needs compute capability 8.0.
// With row = lane / 4 and k = 2 · (lane % 4), each word holds two neighbours along k:
//   a  (row, k), (row + 8, k), (row, k + 8), (row + 8, k + 8)       b  (k, row), (k + 8, row)
//   c  (row, k), (row, k + 1), (row + 8, k), (row + 8, k + 1), one float each
#pragma once

#ifdef __CUDACC_RTC__

#define PK_MMA(T, type)                                                                              \
  __device__ inline void mma(T, float (&c)[4], uint4 a, uint2 b) {                                   \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                               \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                            \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                             \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));                               \
  }
PK_MMA(__half, "f16")
PK_MMA(__nv_bfloat16, "bf16")

#else

// The emulator's lanes pass their words round.
template <typename T> void mma(T, float (&c)[4], uint4 a, uint2 b) {
  uint2 offers[3] = {{a.x, a.z}, {a.y, a.w}, b};
  T all[3][8][16];  // a's upper rows, its lower rows, and b's columns
  for (int i = 0; i < 3; i++)
    memcpy(all[i], emulator::sync_warp(~0u, __builtin_bit_cast(uint64_t, offers[i])), sizeof all[i]);
  int lane = emulator::lane();
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++) c[i] += float(all[i / 2][lane / 4][k]) * float(all[2][lane % 4 * 2 + i % 2][k]);
}

#endif
