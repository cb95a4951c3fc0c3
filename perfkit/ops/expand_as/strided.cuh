// How the early rungs find an element: by division and remainder, in 64 bits, one dimension at a time.
#pragma once

struct Strided {
  long long rank, count;
  long long size[8], stride[8];  // innermost first

  __device__ long long offset(long long i) const {
    long long offset = 0;
#pragma unroll
    for (int d = 0; d < 8; d++) {
      if (d >= rank) break;
      // What is left of i in the outermost dimension is already its coordinate.
      long long outer = d + 1 < rank ? i / size[d] : 0;
      offset += (i - outer * size[d]) * stride[d];
      i = outer;
    }
    return offset;
  }
};
