// Moves bytes and does nothing else: the fastest that this GPU reads READS streams while it writes WRITES.

template <int READS, int WRITES, int THREADS, int UNROLL, bool LOOP>
__global__ void stream(const uint4* in, uint4* out, unsigned count, unsigned never) {
  unsigned step = gridDim.x * THREADS;
  for (unsigned first = blockIdx.x * THREADS * UNROLL + threadIdx.x; first < count; first += step * UNROLL) {
    uint4 value[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      unsigned i = min(first + u * THREADS, count - 1);
      value[u] = make_uint4(i, ~i, first, count);
#pragma unroll
      for (int r = 0; r < READS; r++) {
        uint4 got = __ldg(in + r * count + i);
        value[u] = make_uint4(value[u].x ^ got.x, value[u].y ^ got.y, value[u].z ^ got.z, value[u].w ^ got.w);
      }
    }
    unsigned digest = 0;
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      unsigned i = first + u * THREADS;
      digest += value[u].x + value[u].y + value[u].z + value[u].w;
#pragma unroll
      for (int w = 0; w < WRITES; w++)
        if (i < count) out[w * count + i] = value[u];
    }
    // The compiler would drop loads whose values are never used.
    if (WRITES == 0 && digest == never) out[0] = value[0];
    if (!LOOP) break;
  }
}
