// The few helpers that most kernels want. Every kernel gets them without an #include.
#pragma once

namespace pk {

template <typename T> struct Accumulator { using type = float; };
template <> struct Accumulator<double> { using type = double; };

// The type to do T's arithmetic in: double for double, and float for the rest.
template <typename T> using Acc = typename Accumulator<T>::type;

// N elements that are loaded or stored by one instruction. The address must be a multiple of their size.
template <typename T, int N> struct alignas(sizeof(T) * N) Vec { T at[N]; };

template <int BYTES> struct Word { using type = uint4; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<4> { using type = unsigned; };
template <> struct Word<2> { using type = unsigned short; };

// Loading raw words keeps it one instruction, and leaves the unpacking until the value is used.
template <typename V, typename T> __device__ V load_as(const T* address) {
  auto word = __ldg(reinterpret_cast<const typename Word<sizeof(V)>::type*>(address));
  V value;
  memcpy(&value, &word, sizeof(V));
  return value;
}

// To global memory. The compiler may split a plain assignment into narrow stores.
template <typename V, typename T> __device__ void store_as(T* address, const V& value) {
  typename Word<sizeof(V)>::type word;
  memcpy(&word, &value, sizeof(V));
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(V) == 16)
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 ::"l"(address), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w) : "memory");
  else if constexpr (sizeof(V) == 8)
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(word.x), "r"(word.y) : "memory");
  else
#endif
    *reinterpret_cast<decltype(word)*>(address) = word;
}

// This thread's place in a one-dimensional grid, and the grid's size. 64 bits, so that neither wraps.
__device__ inline long long thread_index() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline long long thread_count() { return (long long)gridDim.x * blockDim.x; }

// The sum of `value` over a warp, or over each group of LANES that lie APART, in every lane. All 32 must call it.
template <int LANES = 32, int APART = 1, typename A> __device__ A warp_sum(A value) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(0xffffffff, value, distance * APART);
  return value;
}

// The sum of COUNT terms, a power of two, that lie STRIDE apart. In pairs, so that the additions overlap.
template <int COUNT, int STRIDE, typename A> __device__ A add_up(const A* terms) {
  if constexpr (COUNT == 1)
    return terms[0];
  else
    return add_up<COUNT / 2, STRIDE>(terms) + add_up<COUNT / 2, STRIDE>(terms + COUNT / 2 * STRIDE);
}

}  // namespace pk
