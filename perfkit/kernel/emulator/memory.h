// Loads and stores with cache hints, atomics and fences.
#pragma once

#define PK_LOAD(name) template <typename T> PK_INLINED T name(const T* address) { return *address; }
#define PK_STORE(name) \
  template <typename T> PK_INLINED void name(T* address, std::common_type_t<T> value) { *address = value; }
PK_LOAD(__ldg) PK_LOAD(__ldca) PK_LOAD(__ldcg) PK_LOAD(__ldcs) PK_LOAD(__ldlu) PK_LOAD(__ldcv)
PK_STORE(__stwb) PK_STORE(__stcg) PK_STORE(__stcs) PK_STORE(__stwt)

// Only PTX can use the result, so a kernel that calls this is refused a little later.
inline size_t __cvta_generic_to_shared(const void* address) { return size_t(address); }

namespace emulator {

template <typename T> T sum(const T& a, const T& b) {
  if constexpr (std::is_integral_v<T>) return std::make_unsigned_t<T>(a) + b;  // which wraps around
  else if constexpr (std::is_same_v<T, float2>) return {a.x + b.x, a.y + b.y};
  else if constexpr (std::is_same_v<T, float4>) return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  else return a + b;
}

}  // namespace emulator

// One thread runs at a time, so every update is atomic and every write is seen at once.
#define PK_ATOMIC_IN_SCOPE(name, result)                                        \
  template <typename T>                                                         \
  PK_INLINED T name(T* address, std::common_type_t<T> value) {                  \
    emulator::Atomic whole(address);                                            \
    T old = *address;                                                           \
    *address = result;                                                          \
    return old;                                                                 \
  }
#define PK_ATOMIC(name, result) \
  PK_ATOMIC_IN_SCOPE(name, result) PK_ATOMIC_IN_SCOPE(name##_block, result) PK_ATOMIC_IN_SCOPE(name##_system, result)
PK_ATOMIC(atomicExch, value)
PK_ATOMIC(atomicAdd, emulator::sum(old, value))
PK_ATOMIC(atomicSub, unsigned(old) - value)
PK_ATOMIC(atomicMax, max(old, value))
PK_ATOMIC(atomicMin, min(old, value))
PK_ATOMIC(atomicAnd, old & value)
PK_ATOMIC(atomicOr, old | value)
PK_ATOMIC(atomicXor, old ^ value)
PK_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
PK_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
template <typename T> T atomicCAS(T* address, std::common_type_t<T> expected, std::common_type_t<T> value) {
  return emulator::Atomic{address}, atomicExch(address, *address == expected ? value : *address);
}

inline void __threadfence() { emulator::fenced = true; }
inline void __threadfence_system() { emulator::fenced = true; }
inline void __threadfence_block() {}
