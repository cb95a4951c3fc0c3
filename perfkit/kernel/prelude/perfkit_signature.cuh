// Lets the compiler confirm the parameter types that signature.py read from a kernel's text.
#pragma once

namespace pk::signature {

// One number for all types whose values are passed alike: for an integer or a struct, its size.
template <typename T> constexpr long kind = sizeof(T);
template <> inline constexpr long kind<void> = 0;
template <> inline constexpr long kind<double> = -1;
template <> inline constexpr long kind<float> = -2;
template <> inline constexpr long kind<__half> = -3;
template <> inline constexpr long kind<__nv_bfloat16> = -4;
template <typename T> constexpr long kind<const T> = kind<T>;
template <typename T> constexpr long kind<volatile T> = kind<T>;
template <typename T> constexpr long kind<const volatile T> = kind<T>;
constexpr long POINTER = 1 << 20;
template <typename T> constexpr long kind<T*> = 2 * POINTER + kind<T>;

// The kind of a kernel's I-th parameter, or 0 if it has no such parameter.
template <int I, typename Kernel> constexpr long parameter = 0;
template <int I, typename First, typename... Rest>
constexpr long parameter<I, void(First, Rest...)> = I == 0 ? kind<First> : parameter<I - 1, void(Rest...)>;

}  // namespace pk::signature
