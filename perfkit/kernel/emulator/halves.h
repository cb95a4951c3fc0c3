// cuda_fp16.h and cuda_bf16.h. Every operation rounds its result to 16 bits, as it does on a GPU.
//
// Functions take their operands by reference, since g++ shows the watcher no load of a struct that goes straight
// into a call. They copy a pair before they read it, so that it is one load.
#pragma once

#define PK_HALF_TYPES(H, Pair, FORMAT)                                          \
  struct H##_raw { unsigned short x; };                                         \
  struct alignas(4) Pair##_raw { unsigned short x, y; };                        \
  struct H {                                                                    \
    uint16_t bits;                                                              \
    H() = default;                                                              \
    constexpr H(const H##_raw& raw) : bits(raw.x) {}                            \
    template <typename N, typename = std::enable_if_t<std::is_arithmetic_v<N>>> \
    H(N number) : bits(encode(number, FORMAT)) {}                               \
    template <typename Other, int = sizeof(Other::bits)>                        \
    explicit H(const Other& other) : H(float(other)) {}                         \
    operator float() const volatile { return decode(bits, FORMAT); }            \
    operator H##_raw() const { return {bits}; }                                 \
    PK_BUILT_IN H(const volatile H& other) : bits(other.bits) {}                \
    PK_BUILT_IN void operator=(const H& other) volatile { bits = other.bits; }  \
  };                                                                            \
  struct alignas(4) Pair {                                                      \
    H x, y;                                                                     \
    Pair() = default;                                                           \
    Pair(const H& x, const H& y) : x(x), y(y) {}                                \
    Pair(const Pair##_raw& raw) : x(H##_raw{raw.x}), y(H##_raw{raw.y}) {}       \
    operator Pair##_raw() const { return {x.bits, y.bits}; }                    \
  };
PK_HALF_TYPES(__half, __half2, emulator::HALF)
PK_HALF_TYPES(__nv_bfloat16, __nv_bfloat162, emulator::BFLOAT16)
using half = __half;
using half2 = __half2;
using __nv_half = __half;
using __nv_half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

// ---- Arithmetic. Each macro defines a function of halves, and the same function of pairs.

#define PK_UNARY(H, Pair, name, pair_name, result)                   \
  PK_BUILT_IN H name(const H& x) { double a = x; return H(result); } \
  PK_BUILT_IN Pair pair_name(const Pair& x) { Pair a = x; return {name(a.x), name(a.y)}; }
#define PK_BINARY(H, Pair, name, pair_name, result)                                     \
  PK_BUILT_IN H name(const H& x, const H& y) { double a = x, b = y; return H(result); } \
  PK_BUILT_IN Pair pair_name(const Pair& x, const Pair& y) {                            \
    Pair a = x, b = y;                                                                  \
    return {name(a.x, b.x), name(a.y, b.y)};                                            \
  }
#define PK_FUSED(H, Pair, suffix, result)                                                                  \
  PK_BUILT_IN H __hfma##suffix(const H& x, const H& y, const H& z) {                                       \
    double a = double(x) * double(y) + double(z);                                                          \
    return H(result);                                                                                      \
  }                                                                                                        \
  PK_BUILT_IN Pair __hfma2##suffix(const Pair& x, const Pair& y, const Pair& z) {                          \
    Pair a = x, b = y, c = z;                                                                              \
    return {__hfma##suffix(a.x, b.x, c.x), __hfma##suffix(a.y, b.y, c.y)};                                 \
  }
#define PK_OPERATOR(H, Pair, name, op)                                                 \
  PK_BINARY(H, Pair, __h##name, __h##name##2, a op b)                                  \
  PK_BINARY(H, Pair, operator op, operator op, a op b)                                 \
  PK_BUILT_IN H& operator op##=(H& a, const H& b) { return a = __h##name(a, b); }      \
  PK_BUILT_IN Pair& operator op##=(Pair& a, const Pair& b) { return a = __h##name##2(a, b); }
#define PK_COMPARISON(H, Pair, name, op)                                              \
  PK_BUILT_IN bool __h##name(const H& a, const H& b) { return float(a) op float(b); } \
  PK_BUILT_IN Pair __h##name##2(const Pair& x, const Pair& y) {                       \
    Pair a = x, b = y;                                                                \
    return {__h##name(a.x, b.x), __h##name(a.y, b.y)};                                \
  }
#define PK_MATH(H, Pair, name) PK_UNARY(H, Pair, h##name, h2##name, name(a))

#define PK_ARITHMETIC(H, Pair)                                                                               \
  PK_OPERATOR(H, Pair, add, +) PK_OPERATOR(H, Pair, sub, -)                                                  \
  PK_OPERATOR(H, Pair, mul, *) PK_OPERATOR(H, Pair, div, /)                                                  \
  PK_BINARY(H, Pair, __hadd_rn, __hadd2_rn, a + b) PK_BINARY(H, Pair, __hmul_rn, __hmul2_rn, a * b)          \
  PK_BINARY(H, Pair, __hmax, __hmax2, fmax(a, b)) PK_BINARY(H, Pair, __hmin, __hmin2, fmin(a, b))            \
  PK_BUILT_IN Pair __h2div(const Pair& a, const Pair& b) { return __hdiv2(a, b); }                           \
  PK_FUSED(H, Pair, , a) PK_FUSED(H, Pair, _relu, a < 0 ? 0 : a)                                             \
  PK_UNARY(H, Pair, operator-, operator-, -a) PK_UNARY(H, Pair, __hneg, __hneg2, -a)                         \
  PK_UNARY(H, Pair, __habs, __habs2, fabs(a)) PK_UNARY(H, Pair, hrcp, h2rcp, 1 / a)                          \
  PK_UNARY(H, Pair, hexp10, h2exp10, pow(10, a))                                                             \
  PK_MATH(H, Pair, sqrt) PK_MATH(H, Pair, rsqrt) PK_MATH(H, Pair, exp) PK_MATH(H, Pair, exp2)                \
  PK_MATH(H, Pair, log) PK_MATH(H, Pair, log2) PK_MATH(H, Pair, log10) PK_MATH(H, Pair, sin)                 \
  PK_MATH(H, Pair, cos) PK_MATH(H, Pair, tanh) PK_MATH(H, Pair, floor) PK_MATH(H, Pair, ceil)                \
  PK_MATH(H, Pair, trunc) PK_MATH(H, Pair, rint)                                                             \
  PK_COMPARISON(H, Pair, eq, ==) PK_COMPARISON(H, Pair, lt, <) PK_COMPARISON(H, Pair, le, <=)                \
  PK_COMPARISON(H, Pair, gt, >) PK_COMPARISON(H, Pair, ge, >=)                                               \
  PK_BUILT_IN bool __hne(const H& a, const H& b) { return __hlt(a, b) || __hgt(a, b); }                      \
  PK_BUILT_IN bool __hisnan(const H& a) { return isnan(float(a)); }                                          \
  PK_BUILT_IN int __hisinf(const H& a) { return (float(a) == INFINITY) - (float(a) == -INFINITY); }
PK_ARITHMETIC(__half, __half2)
PK_ARITHMETIC(__nv_bfloat16, __nv_bfloat162)

// ---- Conversions. `name` is "half" or "bfloat16", as the functions spell it.

#define PK_TO_HALF(mode, name, H, From, FORMAT) \
  PK_BUILT_IN H name##_##mode(From x) { return H##_raw{uint16_t(encode(x, FORMAT, emulator::mode))}; }
#define PK_CONVERSIONS(H, Pair, name, FORMAT)                                                         \
  PK_ROUNDINGS(PK_TO_HALF, __float2##name, H, float, FORMAT)                                          \
  PK_ROUNDINGS(PK_TO_HALF, __int2##name, H, int, FORMAT)                                              \
  PK_ROUNDINGS(PK_TO_INTEGER, __##name##2int, int, H)                                                 \
  PK_TO_HALF(rn, __uint2##name, H, unsigned, FORMAT)                                                  \
  PK_TO_HALF(rn, __short2##name, H, short, FORMAT)                                                    \
  PK_TO_HALF(rn, __ushort2##name, H, unsigned short, FORMAT)                                          \
  PK_BUILT_IN H __float2##name(float x) { return x; }                                                 \
  PK_BUILT_IN H __double2##name(double x) { return x; }                                               \
  PK_BUILT_IN float __##name##2float(const H& x) { return x; }                                        \
  PK_BUILT_IN H __ushort_as_##name(unsigned short bits) { return H##_raw{bits}; }                     \
  PK_BUILT_IN H __short_as_##name(short bits) { return __ushort_as_##name(bits); }                    \
  PK_BUILT_IN unsigned short __##name##_as_ushort(const H& x) { return x.bits; }                      \
  PK_BUILT_IN short __##name##_as_short(const H& x) { return x.bits; }                                \
  PK_BUILT_IN Pair make_##name##2(const H& x, const H& y) { return {x, y}; }                          \
  PK_BUILT_IN Pair __halves2##name##2(const H& x, const H& y) { return {x, y}; }                      \
  PK_BUILT_IN Pair __##name##2##name##2(const H& x) { H a = x; return {a, a}; }                       \
  PK_BUILT_IN Pair __floats2##name##2_rn(float x, float y) { return {x, y}; }                         \
  PK_BUILT_IN Pair __float2##name##2_rn(float x) { return {x, x}; }                                   \
  PK_BUILT_IN Pair __float22##name##2_rn(const float2& x) { float2 a = x; return {a.x, a.y}; }        \
  PK_BUILT_IN float2 __##name##22float2(const Pair& x) { Pair a = x; return {a.x, a.y}; }             \
  PK_BUILT_IN H __low2##name(const Pair& x) { Pair a = x; return a.x; }                               \
  PK_BUILT_IN H __high2##name(const Pair& x) { Pair a = x; return a.y; }                              \
  PK_BUILT_IN float __low2float(const Pair& x) { return __low2##name(x); }                            \
  PK_BUILT_IN float __high2float(const Pair& x) { return __high2##name(x); }                          \
  PK_BUILT_IN Pair __low2##name##2(const Pair& x) { return __##name##2##name##2(__low2##name(x)); }   \
  PK_BUILT_IN Pair __high2##name##2(const Pair& x) { return __##name##2##name##2(__high2##name(x)); } \
  PK_BUILT_IN Pair __lowhigh2highlow(const Pair& x) { Pair a = x; return {a.y, a.x}; }                \
  PK_BUILT_IN Pair __lows2##name##2(const Pair& a, const Pair& b) { return {a.x, b.x}; }              \
  PK_BUILT_IN Pair __highs2##name##2(const Pair& a, const Pair& b) { return {a.y, b.y}; }
PK_CONVERSIONS(__half, __half2, half, emulator::HALF)
PK_CONVERSIONS(__nv_bfloat16, __nv_bfloat162, bfloat16, emulator::BFLOAT16)
