// A dimension's length, with what it takes to divide by it quickly. dims.py's `magic` works that out.
#pragma once

namespace broadcast {

using Index = INDEX;

struct Size {
  Index count, magic, shift;

  // A GPU has no instruction for integer division. A multiply and a shift do it for i < 2^31.
  __device__ Index divide(Index i) const {
    if constexpr (sizeof(Index) == 4) return (__umulhi(i, magic) + i) >> shift;
    return i / count;
  }

  // Takes this dimension's place off the index `i`, and returns it.
  __device__ Index peel(Index& i) const {
    Index outer = divide(i), place = i - outer * count;
    return i = outer, place;
  }
};

}  // namespace broadcast
