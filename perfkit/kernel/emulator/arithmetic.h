// CUDA's functions of floats and integers that C lacks. The fast ones, such as __expf, are as accurate as C's here.
#pragma once
#include "rounding.h"

#define CUDART_INF_F INFINITY
#define CUDART_INF HUGE_VAL
#define CUDART_NAN_F NAN
#define CUDART_PI_F 3.141592654f
#define CUDART_PI M_PI

// The C library may declare these names for itself.
#define __expf(x) expf(x)
#define __exp10f(x) powf(10, x)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)
#define __log10f(x) log10f(x)
#define __powf(x, y) powf(x, y)
#define __sinf(x) sinf(x)
#define __cosf(x) cosf(x)
#define __tanf(x) tanf(x)
#define __tanhf(x) tanhf(x)
#define __sincosf(x, sine, cosine) sincosf(x, sine, cosine)

#define PK_ROUNDED_TO_NEAREST(letter, T)                            \
  PK_BUILT_IN T __##letter##add_rn(T a, T b) { return a + b; }      \
  PK_BUILT_IN T __##letter##sub_rn(T a, T b) { return a - b; }      \
  PK_BUILT_IN T __##letter##mul_rn(T a, T b) { return a * b; }      \
  PK_BUILT_IN T __##letter##div_rn(T a, T b) { return a / b; }      \
  PK_BUILT_IN T __##letter##rcp_rn(T a) { return 1 / a; }           \
  PK_BUILT_IN T __##letter##sqrt_rn(T a) { return sqrt(a); }
PK_ROUNDED_TO_NEAREST(f, float)
PK_ROUNDED_TO_NEAREST(d, double)
PK_BUILT_IN float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
PK_BUILT_IN double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
PK_BUILT_IN float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }
PK_BUILT_IN float __fdividef(float a, float b) { return a / b; }
PK_BUILT_IN float fdividef(float a, float b) { return a / b; }
PK_BUILT_IN float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
PK_BUILT_IN float rsqrtf(float x) { return 1 / sqrtf(x); }
template <typename A> auto rsqrt(A x) { return 1 / sqrt(x); }
PK_BUILT_IN float normcdff(float x) { return erfc(-x * M_SQRT1_2) / 2; }
PK_BUILT_IN double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
PK_BUILT_IN float sinpif(float x) { return sin(M_PI * remainder(x, 2.0)); }
PK_BUILT_IN float cospif(float x) { return cos(M_PI * remainder(x, 2.0)); }

// Like CUDA's, these return the other number when one is NaN. After `using namespace std`, the overloads for floats
// win over std::min and std::max, which do not.
#define PK_EXTREME(name, beats)                                                                                      \
  template <typename A, typename B> std::common_type_t<A, B> name(A a, B b) { return b beats a || a != a ? b : a; } \
  PK_BUILT_IN float name(float a, float b) { return f##name(a, b); }                                                 \
  PK_BUILT_IN double name(double a, double b) { return f##name(a, b); }
PK_EXTREME(min, <)
PK_EXTREME(max, >)

#define PK_BIT_CAST(name, To, From) PK_BUILT_IN To name(From x) { return __builtin_bit_cast(To, x); }
PK_BIT_CAST(__int_as_float, float, int)
PK_BIT_CAST(__uint_as_float, float, unsigned)
PK_BIT_CAST(__float_as_int, int, float)
PK_BIT_CAST(__float_as_uint, unsigned, float)
PK_BIT_CAST(__longlong_as_double, double, long long)
PK_BIT_CAST(__double_as_longlong, long long, double)

namespace emulator {

// As on a GPU, a number beyond the integer's range gives the nearest end of it.
template <typename I> I to_integer(double number, Rounding rounding) {
  constexpr I MOST = std::make_unsigned_t<I>(-1) >> std::is_signed_v<I>, LEAST = ~MOST;
  if (number != number) return sizeof(I) == 8 ? I(1ull << 63) : 0;
  number = round_to_integer(number, rounding);
  return number >= double(MOST) ? MOST : number <= double(LEAST) ? LEAST : I(number);
}

}  // namespace emulator

// Each of these defines four functions, one for each way to round.
#define PK_ROUNDINGS(DEFINE, ...) \
  DEFINE(rn, __VA_ARGS__) DEFINE(rz, __VA_ARGS__) DEFINE(rd, __VA_ARGS__) DEFINE(ru, __VA_ARGS__)
#define PK_TO_INTEGER(mode, name, I, From) \
  PK_BUILT_IN I name##_##mode(const From& x) { return emulator::to_integer<I>(x, emulator::mode); }
#define PK_TO_FLOAT(mode, name, From) \
  PK_BUILT_IN float name##_##mode(From x) { return __uint_as_float(encode(x, emulator::FLOAT, emulator::mode)); }
PK_ROUNDINGS(PK_TO_INTEGER, __float2int, int, float)
PK_ROUNDINGS(PK_TO_INTEGER, __float2uint, unsigned, float)
PK_ROUNDINGS(PK_TO_INTEGER, __float2ll, long long, float)
PK_ROUNDINGS(PK_TO_INTEGER, __double2int, int, double)
PK_ROUNDINGS(PK_TO_FLOAT, __int2float, int)
PK_ROUNDINGS(PK_TO_FLOAT, __uint2float, unsigned)
PK_ROUNDINGS(PK_TO_FLOAT, __double2float, double)

PK_BUILT_IN int __popc(unsigned bits) { return __builtin_popcount(bits); }
PK_BUILT_IN int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
PK_BUILT_IN int __ffs(int bits) { return __builtin_ffs(bits); }
PK_BUILT_IN int __ffsll(long long bits) { return __builtin_ffsll(bits); }
PK_BUILT_IN int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
PK_BUILT_IN int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
PK_BUILT_IN unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
PK_BUILT_IN int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
PK_BUILT_IN unsigned long long __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }
PK_BUILT_IN unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
PK_BUILT_IN int __mul24(unsigned a, unsigned b) { return int64_t(int(a << 8) >> 8) * (int(b << 8) >> 8); }
PK_BUILT_IN unsigned __sad(int a, int b, unsigned c) { return c + (a < b ? unsigned(b) - a : unsigned(a) - b); }
PK_BUILT_IN unsigned __usad(unsigned a, unsigned b, unsigned c) { return c + (a < b ? b - a : a - b); }
PK_BUILT_IN unsigned umin(unsigned a, unsigned b) { return min(a, b); }
PK_BUILT_IN unsigned umax(unsigned a, unsigned b) { return max(a, b); }

PK_BUILT_IN unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return (uint64_t(high) << 32 | low) << (by & 31) >> 32;
}
PK_BUILT_IN unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (uint64_t(high) << 32 | low) >> (by & 31);
}
PK_BUILT_IN unsigned __brev(unsigned bits) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; bit++) reversed |= (bits >> bit & 1) << (31 - bit);
  return reversed;
}
PK_BUILT_IN unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned chosen = 0;
  for (int byte = 0; byte < 4; byte++)
    chosen |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * byte & 7) & 0xff) << 8 * byte;
  return chosen;
}
#define PK_DOT_OF_BYTES(T, Byte)                                                            \
  PK_BUILT_IN T __dp4a(T a, T b, T c) {                                                     \
    unsigned sum = c;                                                                       \
    for (int shift = 0; shift < 32; shift += 8) sum += Byte(a >> shift) * Byte(b >> shift); \
    return sum;                                                                             \
  }
PK_DOT_OF_BYTES(int, int8_t)
PK_DOT_OF_BYTES(unsigned, uint8_t)
