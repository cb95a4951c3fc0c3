// How the early rungs find an element: by division and remainder, in 64 bits, one dimension at a time.
#pragma once

struct Strided {
  long long rank, count;
  long long size[8], stride[8];  // innermost first

  __device__ long long offset(long long i) const {
    long long offset = 0;
    for (int d = 0; d < rank; d++) {
      offset += i % size[d] * stride[d];
      i /= size[d];
    }
    return offset;
  }
};
