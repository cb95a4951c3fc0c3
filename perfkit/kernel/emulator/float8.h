// cuda_fp8.h. As there, the constructors saturate: what is too large, or infinite, becomes the largest finite number.
#pragma once

using __nv_fp8_storage_t = unsigned char;
using __nv_fp8x2_storage_t = unsigned short;
using __nv_fp8x4_storage_t = unsigned;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

namespace emulator {
inline Format format_of(__nv_fp8_interpretation_t kind) { return kind == __NV_E4M3 ? E4M3 : E5M2; }
}  // namespace emulator

#define PK_TO_FLOAT8(name, From, pair_name, FromPair, Number)                                              \
  inline __nv_fp8_storage_t __nv_cvt_##name##_to_fp8(From x, __nv_saturation_t saturation,                 \
                                                     __nv_fp8_interpretation_t kind) {                     \
    return encode(Number(x), emulator::format_of(kind), emulator::rn, saturation == __NV_SATFINITE);       \
  }                                                                                                        \
  inline __nv_fp8x2_storage_t __nv_cvt_##pair_name##_to_fp8x2(FromPair pair, __nv_saturation_t saturation, \
                                                              __nv_fp8_interpretation_t kind) {            \
    return __nv_cvt_##name##_to_fp8(From{pair.x}, saturation, kind) |                                      \
           __nv_cvt_##name##_to_fp8(From{pair.y}, saturation, kind) << 8;                                  \
  }
PK_TO_FLOAT8(double, double, double2, double2, double)
PK_TO_FLOAT8(float, float, float2, float2, float)
PK_TO_FLOAT8(halfraw, __half_raw, halfraw2, __half2_raw, __half)
PK_TO_FLOAT8(bfloat16raw, __nv_bfloat16_raw, bfloat16raw2, __nv_bfloat162_raw, __nv_bfloat16)

inline __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t bits, __nv_fp8_interpretation_t kind) {
  return __half(decode(bits, emulator::format_of(kind)));
}
inline __half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t bits, __nv_fp8_interpretation_t kind) {
  return {__nv_cvt_fp8_to_halfraw(bits, kind).x, __nv_cvt_fp8_to_halfraw(bits >> 8, kind).x};
}

#define PK_FLOAT8_TYPES(name, KIND)                                                                            \
  struct __nv_fp8_##name {                                                                                     \
    __nv_fp8_storage_t __x;                                                                                    \
    __nv_fp8_##name() = default;                                                                               \
    template <typename Number, typename = std::enable_if_t<std::is_convertible_v<Number, double>>>             \
    explicit __nv_fp8_##name(const Number& x) : __x(__nv_cvt_double_to_fp8(x, __NV_SATFINITE, KIND)) {}        \
    template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>                      \
    explicit operator Number() const {                                                                         \
      float x = decode(__x, emulator::format_of(KIND));                                                        \
      if constexpr (std::is_integral_v<Number> && !std::is_same_v<Number, bool>)                               \
        return emulator::to_integer<Number>(x, emulator::rz);                                                  \
      return x;                                                                                                \
    }                                                                                                          \
    PK_INLINED explicit operator __half() const { return float(*this); }                                       \
    PK_INLINED explicit operator __nv_bfloat16() const { return float(*this); }                                \
  };                                                                                                           \
  struct __nv_fp8x2_##name {                                                                                   \
    __nv_fp8x2_storage_t __x;                                                                                  \
    __nv_fp8x2_##name() = default;                                                                             \
    template <typename Pair, typename = decltype(Pair::y)> explicit __nv_fp8x2_##name(const Pair& pair)        \
        : __x(__nv_cvt_double2_to_fp8x2({pair.x, pair.y}, __NV_SATFINITE, KIND)) {}                            \
    PK_INLINED explicit operator __half2() const { return __nv_cvt_fp8x2_to_halfraw2(__x, KIND); }             \
    PK_INLINED explicit operator float2() const {                                                              \
      return __half22float2(__nv_cvt_fp8x2_to_halfraw2(__x, KIND));                                            \
    }                                                                                                          \
  };                                                                                                           \
  struct __nv_fp8x4_##name {                                                                                   \
    __nv_fp8x4_storage_t __x;                                                                                  \
    __nv_fp8x4_##name() = default;                                                                             \
    template <typename Pair> __nv_fp8x4_##name(const Pair& low, const Pair& high)                              \
        : __x(__nv_fp8x2_##name(low).__x | unsigned(__nv_fp8x2_##name(high).__x) << 16) {}                     \
    explicit __nv_fp8x4_##name(const float4& x) : __nv_fp8x4_##name(float2{x.x, x.y}, float2{x.z, x.w}) {}     \
    PK_INLINED explicit operator float4() const {                                                              \
      __half2 low = __nv_cvt_fp8x2_to_halfraw2(__x, KIND), high = __nv_cvt_fp8x2_to_halfraw2(__x >> 16, KIND); \
      return {low.x, low.y, high.x, high.y};                                                                   \
    }                                                                                                          \
  };
PK_FLOAT8_TYPES(e4m3, __NV_E4M3)
PK_FLOAT8_TYPES(e5m2, __NV_E5M2)
