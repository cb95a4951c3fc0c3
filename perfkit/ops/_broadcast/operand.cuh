// One tensor of a broadcast kernel, and how to find its elements.
//
// plan.py compiles a kernel for each pattern, and passes the sizes at run time. It defines:
//   ROLES   how each operand is reached (see Role)     WIDTH    elements in one vector access
//   RANK    dimensions left after merging              UNROLL   vectors that a thread loads before it uses any
//   SUMMED  how many of those are summed over          COLUMNS  the innermost dimension is kept in a sum
//   INDEX   a 32- or 64-bit type                       RAGGED   its length is not a multiple of WIDTH
//   ACC     float or double                            STRIDES  each 0, 1, or 2 for any other
// and KEEPERS, LANES, CLUSTER and SPLIT from the Tiling in rule.py.
#pragma once
#include "size.cuh"

namespace broadcast {

using Acc = ACC;

enum Role {
  UNUSED,
  DENSE,   // an input laid out as the loop runs, and aligned: one wide load
  WIDE,    // an input with strides of its own, whose rows are contiguous and aligned: one wide load
  REPEAT,  // an input that is constant along a row: one narrow load
  GATHER,  // any other input: a load for each element
  STORE,   // a full-size output
  SUM,     // an output that is summed over the first SUMMED dimensions
};

__host__ __device__ constexpr Role role_of(int operand) {
  constexpr Role roles[] = {ROLES, UNUSED};
  return roles[operand];
}

// How many of the first `operands` have a role from `first` to `last`.
__host__ __device__ constexpr int count_roles(int operands, Role first, Role last) {
  int count = 0;
  for (int i = 0; i < operands; i++) count += role_of(i) >= first && role_of(i) <= last;
  return count;
}

template <Role... roles> constexpr int how_many = sizeof...(roles);
constexpr int OPERANDS = how_many<ROLES>;
constexpr int KEEP = COLUMNS ? WIDTH : 1;  // sums that one thread carries for each output

// Offset 0 serves all dense operands. Each input with strides of its own has another.
constexpr int TRACKS = 1 + count_roles(OPERANDS, WIDE, GATHER);
struct Offsets { Index at[TRACKS]; };

// The summed dimensions come first, then the kept ones; each group from the innermost outwards.
// What is always read comes first, because a small kernel waits for each cache line of its arguments.
struct Layout {
  Index kept;  // the product of those dimensions' sizes
#if SUMMED
  Index summed;
  Offsets strides[RANK];
  Index row;  // the innermost dimension's true length; its Size is rounded down to whole vectors
  Size size[RANK];
#else
  Size size[RANK];
  Offsets strides[RANK];
#endif

  // A stride of 0 or 1 is part of the pattern, so it costs neither a load nor a multiplication.
  __device__ Offsets stride(int d) const {
    constexpr Index known[RANK][TRACKS] = {STRIDES};
    Offsets stride;
#pragma unroll
    for (int t = 0; t < TRACKS; t++) stride.at[t] = known[d][t] < 2 ? known[d][t] : strides[d].at[t];
    return stride;
  }

  __device__ Offsets step() const { return stride(COLUMNS ? SUMMED : 0); }
};

__device__ inline Offsets advance(Offsets from, Index count, const Offsets& stride) {
#pragma unroll
  for (int t = 0; t < TRACKS; t++) from.at[t] += count * stride.at[t];
  return from;
}

// Where the i-th element of dimensions FIRST to LAST - 1 lies.
template <int FIRST, int LAST> __device__ Offsets locate(const Layout& layout, Index i, Offsets from = {}) {
#pragma unroll
  for (int d = FIRST; d < LAST; d++) {
    Index outer = d == LAST - 1 ? 0 : layout.size[d].divide(i);
    from = advance(from, i - outer * layout.size[d].count, layout.stride(d));
    i = outer;
  }
  return from;
}

// WIDTH neighbouring elements. The first `in_row` are in one row, and any others in the next.
struct Slot {
  Offsets first, last;
  Index in_row;
};

// The I-th operand. A kernel's formula reads and writes `value`, one element at a time.
template <int I, typename T> struct Operand {
  static constexpr Role role = role_of(I);
  static constexpr bool used = role != UNUSED;
  static constexpr bool input = role >= DENSE && role <= GATHER;
  static constexpr int track = role >= WIDE && role <= GATHER ? 1 + count_roles(I, WIDE, GATHER) : 0;
  using Vec = pk::Vec<T, WIDTH>;

  T* data;
  Acc value = 0, sum[KEEP] = {};
  Vec held[UNROLL];
  T ends[UNROLL][2], single;

  __device__ explicit Operand(const T* pointer) : data(const_cast<T*>(pointer)) {}

  __device__ void load(int u, const Slot& slot, const Offsets& step) {
    Index first = slot.first.at[track], last = slot.last.at[track];
    if constexpr (role == DENSE || role == WIDE) held[u] = pk::load_as<Vec>(data + first);
    if constexpr (role == REPEAT) {
      ends[u][0] = pk::load_as<T>(data + first);
      if (RAGGED && SUMMED == 0) ends[u][1] = pk::load_as<T>(data + last);
    }
    if constexpr (role == GATHER) {
#pragma unroll
      for (Index e = 0; e < WIDTH; e++) {
        Index offset = e < slot.in_row ? first + e * step.at[track] : last - (WIDTH - 1 - e) * step.at[track];
        held[u].at[e] = pk::load_as<T>(data + offset);
      }
    }
  }

  __device__ void take(int u, int e, const Slot& slot) {
    if constexpr (role == REPEAT)
      value = Index(e) < slot.in_row ? Acc(ends[u][0]) : Acc(ends[u][1]);
    else if constexpr (input)
      value = Acc(held[u].at[e]);
  }

  __device__ void give(int u, int e) {
    if constexpr (role == STORE) held[u].at[e] = T(value);
    if constexpr (role == SUM) sum[e % KEEP] += value;
  }

  __device__ void store(int u, const Slot& slot) {
    if constexpr (role == STORE) *reinterpret_cast<Vec*>(data + slot.first.at[0]) = held[u];
  }

  // The same steps for one element that no aligned vector covers.
  __device__ void load_single(const Offsets& where) {
    if constexpr (input) single = pk::load_as<T>(data + where.at[track]);
  }

  __device__ void take_single() {
    if constexpr (input) value = Acc(single);
  }

  __device__ void give_single(const Offsets& where) {
    if constexpr (role == STORE) data[where.at[0]] = T(value);
    if constexpr (role == SUM) sum[0] += value;
  }
};

template <typename F, typename... Operands>
__device__ void apply(F& formula, int u, const Slot& slot, Operands&... operands) {
#pragma unroll
  for (int e = 0; e < WIDTH; e++) {
    (operands.take(u, e, slot), ...);
    formula();
    (operands.give(u, e), ...);
  }
  (operands.store(u, slot), ...);
}

template <typename F, typename... Operands>
__device__ void apply_single(F& formula, const Offsets& where, Operands&... operands) {
  (operands.take_single(), ...);
  formula();
  (operands.give_single(where), ...);
}

}  // namespace broadcast
