// CUDA C's keywords, types and built-in functions, for a plain C++ compiler. threads.cpp runs the threads.
#pragma once
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <type_traits>
#include <utility>

#include "threads.h"

#define __global__
// g++ shows the watcher no load of a struct that goes straight into a call. So when it is watched, the kernel's own
// functions are inlined, and those below take halves by reference.
#ifdef __SANITIZE_THREAD__
#define __device__ __attribute__((always_inline))
#else
#define __device__
#endif
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
#define __builtin_assume(fact) ((fact) ? void() : emulator::fail("an assumed fact is false: " #fact))

using uint = unsigned;
constexpr int warpSize = 32;

struct __half {
  _Float16 value;
  __half() = default;
  template <typename N, typename = std::enable_if_t<std::is_arithmetic_v<N>>> __half(N number) : value(number) {}
  operator float() const { return value; }
};

struct __nv_bfloat16 {
  uint16_t bits;
  __nv_bfloat16() = default;
  template <typename N, typename = std::enable_if_t<std::is_arithmetic_v<N>>> __nv_bfloat16(N number) {
    uint32_t wide = __builtin_bit_cast(uint32_t, float(number));
    bits = number != number ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

using half = __half;
using nv_bfloat16 = __nv_bfloat16;

// Arithmetic on two halves rounds its result to a half, as it does on a GPU.
#define PK_OPERATOR(H, op)                                       \
  inline H operator op(const H& a, const H& b) { return float(a) op float(b); } \
  inline H& operator op##=(H& a, const H& b) { return a = a op b; }
#define PK_ARITHMETIC(H) PK_OPERATOR(H, +) PK_OPERATOR(H, -) PK_OPERATOR(H, *) PK_OPERATOR(H, /)
PK_ARITHMETIC(__half)
PK_ARITHMETIC(__nv_bfloat16)

#define PK_VECTORS(name, T)                                       \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };              \
  struct name##3 { T x, y, z; };                                  \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }      \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
PK_VECTORS(float, float)
PK_VECTORS(double, double)
PK_VECTORS(int, int)
PK_VECTORS(uint, unsigned)
PK_VECTORS(uchar, unsigned char)
PK_VECTORS(half, __half)
using __half2 = half2;
struct alignas(4) __nv_bfloat162 { __nv_bfloat16 x, y; };

#define PK_HALF_FUNCTION(name, op)                                                      \
  inline half2 operator op(const half2& left, const half2& right) { \
    half2 a = left, b = right;                                        \
    return {a.x op b.x, a.y op b.y};                                  \
  }                                                                   \
  template <typename H> H __h##name(const H& a, const H& b) { return a op b; } \
  inline half2 __h##name##2(const half2& a, const half2& b) { return a op b; }
PK_HALF_FUNCTION(add, +)
PK_HALF_FUNCTION(sub, -)
PK_HALF_FUNCTION(mul, *)
PK_HALF_FUNCTION(div, /)
template <typename H> H __hfma(H a, H b, H c) { return double(a) * double(b) + double(c); }
inline half2 __hfma2(half2 a, half2 b, half2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
inline float2 __half22float2(const half2& pair) {
  half2 h = pair;  // one load
  return {h.x, h.y};
}
inline float __low2float(const half2& pair) { return __half22float2(pair).x; }
inline float __high2float(const half2& pair) { return __half22float2(pair).y; }
inline half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline half2 __float22half2_rn(float2 f) { return {f.x, f.y}; }
inline half2 __float2half2_rn(float f) { return {f, f}; }

inline float __half2float(const __half& h) { return h; }
inline float __bfloat162float(const __nv_bfloat16& h) { return h; }
inline __half __float2half(float f) { return f; }
inline __half __float2half_rn(float f) { return f; }
inline __half __double2half(double d) { return d; }
inline __half __int2half_rn(int i) { return i; }
inline __nv_bfloat16 __float2bfloat16(float f) { return f; }
inline float __int_as_float(int i) { return __builtin_bit_cast(float, i); }
inline int __float_as_int(float f) { return __builtin_bit_cast(int, f); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <typename A> A rsqrt(A x) { return 1 / sqrt(x); }
inline int __float2int_rn(float x) { return nearbyintf(x); }
inline int __float2int_rd(float x) { return floorf(x); }
inline int __float2int_ru(float x) { return ceilf(x); }
inline int __float2int_rz(float x) { return x; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
#define __fmaf_rn fmaf
#define __expf expf
#define __logf logf
#define __fdividef(a, b) (float(a) / float(b))

// Like CUDA's, these return the other number when one is NaN.
template <typename A, typename B> std::common_type_t<A, B> min(A a, B b) { return b < a || a != a ? b : a; }
template <typename A, typename B> std::common_type_t<A, B> max(A a, B b) { return b > a || a != a ? b : a; }

template <typename T> T __ldg(const T* address) { return *address; }

// One thread runs at a time, so every update is atomic and every write is seen at once.
template <typename T, typename V> T atomicExch(T* address, V value) {
  return emulator::Atomic(), std::exchange(*address, T(value));
}
template <typename T, typename V> T atomicAdd(T* address, V value) {
  return emulator::Atomic(), atomicExch(address, *address + T(value));
}
template <typename T, typename V> T atomicMax(T* address, V value) {
  return emulator::Atomic(), atomicExch(address, max(*address, value));
}
template <typename T, typename V> T atomicMin(T* address, V value) {
  return emulator::Atomic(), atomicExch(address, min(*address, value));
}
template <typename T, typename V> T atomicCAS(T* address, V expected, V value) {
  return emulator::Atomic(), atomicExch(address, *address == T(expected) ? T(value) : *address);
}
inline void __threadfence() { emulator::fenced = true; }

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::sync_warp(mask, 0); }

namespace pk { template <typename A, int BLOCKS, int COUNT> struct ClusterInbox; }

namespace emulator {

// `source` is a lane within the caller's group of `width` lanes. Outside the group, a lane keeps its own value.
template <typename T> T shuffle(unsigned mask, T value, int source, int width) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  const uint64_t* offered = sync_warp(mask, bits);
  if (source < 0 || source >= width) return value;
  bits = offered[lane() / width * width + source];
  if (bits == NO_OFFER) take_from_absent_lane();
  memcpy(&value, &bits, sizeof(T));
  return value;
}

template <typename T> bool declare_shared(const char* name, T& variable) {
  return declare_shared(name, (void*)&variable, sizeof(T), sizeof(std::remove_all_extents_t<T>));
}

// It stands for memory that a cluster's blocks share, so it must last from one block to the next.
template <typename A, int BLOCKS, int COUNT> bool declare_shared(const char*, pk::ClusterInbox<A, BLOCKS, COUNT>&) {
  return false;
}

template <typename... A, size_t... I> void call(void (*kernel)(A...), void** args, std::index_sequence<I...>) {
  kernel(*static_cast<A*>(args[I])...);
}

template <typename... A> void call(void (*kernel)(A...), void** args) {
  call(kernel, args, std::index_sequence_for<A...>());
}

}  // namespace emulator

#define PK_SHUFFLE(name, source)                                                  \
  template <typename T> T name(unsigned mask, T value, int by, int width = 32) { \
    [[maybe_unused]] int lane = emulator::lane() % width;                        \
    return emulator::shuffle(mask, value, source, width);                        \
  }
PK_SHUFFLE(__shfl_sync, by % width)
PK_SHUFFLE(__shfl_up_sync, lane - by)
PK_SHUFFLE(__shfl_down_sync, lane + by)
PK_SHUFFLE(__shfl_xor_sync, lane ^ by)

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const uint64_t* offered = emulator::sync_warp(mask, vote != 0);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; lane++) votes |= unsigned(offered[lane] == 1) << lane;
  return votes & mask;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
