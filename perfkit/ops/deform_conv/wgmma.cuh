// Hopper's asynchronous instructions: a bulk copy into shared memory, and a product by a warpgroup of four warps.
// The emulator does each at once.
#pragma once
#include "mma.cuh"

// A product is c[64 × 64] += a[64 × 16] · b[16 × 64]. Each warp holds 16 rows of `a` and `c` as mma.cuh describes.
// `b` is in shared memory, as two arrays of 64 vectors. A vector has eight terms of one column.
using Sums = float[8][4];

#ifdef __CUDACC__

__device__ inline unsigned in_shared(const void* address) { return __cvta_generic_to_shared(address); }

// An mbarrier. A round ends when `count` threads have arrived, and so has any copy that one of them started.
struct Barrier {
  unsigned long long state;

  __device__ void start(unsigned count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(in_shared(this)), "r"(count) : "memory");
  }
  __device__ void arrive_for_warp() {
    if (threadIdx.x % 32 == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(in_shared(this)) : "memory");
  }
  __device__ void arrive_and_copy(void* to, const void* from, unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
                 ::"r"(in_shared(this)), "r"(in_shared(to)), "l"(from), "r"(bytes) : "memory");
  }
  __device__ void wait(unsigned round) {
    asm volatile("{ .reg .pred done;"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(in_shared(this)), "r"(round % 2) : "memory");
  }
};

// Where `b` starts, and how many vectors its two arrays are apart.
struct Descriptor {
  unsigned word;

  __device__ Descriptor(const uint4* b, unsigned apart) : word(in_shared(b) / 16 % 0x4000 | apart << 16) {}
  // The upper word has the distance from one 8 columns to the next, which is 8 vectors.
  __device__ unsigned long long at(unsigned vector) const { return word + vector | 8ull << 32; }
};

#define PK_FOUR(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define PK_SUMS PK_FOUR(0), PK_FOUR(1), PK_FOUR(2), PK_FOUR(3), PK_FOUR(4), PK_FOUR(5), PK_FOUR(6), PK_FOUR(7)
#define PK_WGMMA(T, type)                                                                                     \
  __device__ inline void wgmma(T, Sums& c, uint4 a, Descriptor b, unsigned first_vector) {                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                                  \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19," \
                 " %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36,"    \
                 " 1, 1, 1, 0;"                                                                               \
                 : PK_SUMS : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.at(first_vector)));                \
  }
PK_WGMMA(__half, "f16")
PK_WGMMA(__nv_bfloat16, "bf16")

// Makes this thread's writes to shared memory visible to the asynchronous instructions.
__device__ inline void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stores four matrices of 8 × 8 halves, transposed. Lane 8 · m + r gives the address of row r of matrix m.
__device__ inline void store_transposed(uint4* row, uint4 matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(in_shared(row)), "r"(matrices.x), "r"(matrices.y), "r"(matrices.z), "r"(matrices.w) : "memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ inline void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// These keep the compiler from moving a read of the sums before a wait, or the making of `a` past `begin_products`.
__device__ inline void pin(Sums& c) { asm volatile("" : PK_SUMS :: "memory"); }
__device__ inline void pin(uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)); }

#else

struct Barrier {
  unsigned long long state;
  void start(unsigned) {}
  void arrive_for_warp() { __syncthreads(); }
  void arrive_and_copy(void* to, const void* from, unsigned bytes) { memcpy(to, from, bytes); }
  void wait(unsigned) {}
};

struct Descriptor { const uint4* start; unsigned apart; };

template <typename T> void wgmma(T, Sums& c, uint4 a, Descriptor b, unsigned first_vector) {
  auto words = reinterpret_cast<const unsigned*>(b.start + first_vector) + emulator::lane();
  for (int n = 0; n < 8; n++) mma(T(), c[n], a, {words[32 * n], words[32 * n + 4 * b.apart]});
}

inline void store_transposed(uint4* row, uint4 matrices) {
  unsigned words[4] = {matrices.x, matrices.y, matrices.z, matrices.w};
  for (int m = 0; m < 4; m++) {
    unsigned word = transposed(words[m]);
    auto to = reinterpret_cast<unsigned*>(__shfl_sync(~0u, (unsigned long long)row, 8 * m + emulator::lane() / 4));
    to[emulator::lane() % 4] = word;
  }
}

inline void publish() {}
inline void begin_products() {}
inline void end_products() {}
inline void wait_for_products() {}
template <typename Registers> void pin(Registers&) {}

#endif
