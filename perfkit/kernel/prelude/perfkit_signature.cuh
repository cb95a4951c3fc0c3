// Has the compiler write a kernel's parameter types into its output, where arguments.py reads them.
#pragma once

struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace pk::signature {

// The letter that arguments.py has for each type. A struct is 's'.
template <typename T, bool IS_ENUM = __is_enum(T)> constexpr char letter = 's';
template <typename T> constexpr char letter<T, true> = letter<__underlying_type(T)>;
// What a pointer to T points at: for a vector such as float4, its elements.
template <typename T> constexpr char element = letter<T>;
template <typename T, int N> constexpr char element<Vec<T, N>> = letter<T>;

#define PK_LETTER(T, code) template <> inline constexpr char letter<T> = code;
PK_LETTER(bool, '?') PK_LETTER(char, 'b') PK_LETTER(signed char, 'b') PK_LETTER(unsigned char, 'B')
PK_LETTER(short, 'h') PK_LETTER(unsigned short, 'H') PK_LETTER(int, 'i') PK_LETTER(unsigned, 'I')
PK_LETTER(long, 'q') PK_LETTER(unsigned long, 'Q') PK_LETTER(long long, 'q') PK_LETTER(unsigned long long, 'Q')
PK_LETTER(double, 'd') PK_LETTER(float, 'f') PK_LETTER(__half, 'e') PK_LETTER(__nv_bfloat16, 'E')
PK_LETTER(__nv_fp8_e4m3, '4') PK_LETTER(__nv_fp8_e5m2, '5')
#undef PK_LETTER
#define PK_VECTOR(V) template <> inline constexpr char element<V> = letter<decltype(V::x)>;
PK_VECTOR(float2) PK_VECTOR(float3) PK_VECTOR(float4) PK_VECTOR(double2) PK_VECTOR(__half2)
PK_VECTOR(__nv_bfloat162) PK_VECTOR(double3) PK_VECTOR(double4) PK_VECTOR(int2) PK_VECTOR(int3) PK_VECTOR(uint3)
PK_VECTOR(char2) PK_VECTOR(char4) PK_VECTOR(uchar2) PK_VECTOR(uchar3) PK_VECTOR(uchar4) PK_VECTOR(short2)
PK_VECTOR(short4) PK_VECTOR(longlong2)
#undef PK_VECTOR

template <typename T> struct Bare { using type = T; static constexpr bool writable = true; };
template <typename T> struct Bare<const T> : Bare<T> { static constexpr bool writable = false; };
template <typename T> struct Bare<volatile T> : Bare<T> {};
template <typename T> struct Bare<const volatile T> : Bare<const T> {};
template <typename T> constexpr char pointee = element<typename Bare<T>::type>;
template <typename T, decltype(sizeof 0) N> constexpr char pointee<T[N]> = pointee<T>;

struct Type { char letter; bool pointer, writable, unused; int bytes; };
template <typename T> constexpr Type parameter = {letter<T>, false, false, false, sizeof(T)};
template <typename T> constexpr Type parameter<T*> = {pointee<T>, true, Bare<T>::writable, false, sizeof(T*)};
template <typename T> constexpr Type parameter<T&> = {'&'};
template <typename T> constexpr Type constant = {pointee<T>, true, false, false, sizeof(T)};

template <int COUNT> struct Types { unsigned long long marker; long long count; Type types[COUNT + 1]; };

// The types of a kernel's parameters, and then of the __constant__ variables that its launch sets.
template <typename Kernel, typename... Constants> constexpr int of = 0;
template <typename... Parameters, typename... Constants>
constexpr Types<sizeof...(Parameters) + sizeof...(Constants)> of<void (*)(Parameters...), Constants...> = {
    0x9d3c71e5b2a8f647, sizeof...(Parameters) + sizeof...(Constants), {parameter<Parameters>..., constant<Constants>...}};

constexpr bool same(const char* a, const char* b) { return *a == *b && (!*a || same(a + 1, b + 1)); }

}  // namespace pk::signature

#define PK_QUOTED(...) #__VA_ARGS__
#define PK_TEXT(...) PK_QUOTED(__VA_ARGS__)
