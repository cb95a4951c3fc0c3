// Rung 1: a block of threads for each output, where rung 0 had one thread.
// Neighbouring threads now read neighbouring terms, and add up their sums as a tree in shared memory.
// (The forward kernel is rung 0's. It is given merged dimensions, so it divides less often.)
#include "strided.cuh"

template <typename T> __global__ void sum_block_per_output(const T* grad, T* out, Strided kept, Strided summed) {
  long long output = blockIdx.x;
  const T* terms = grad + kept.offset(output);

  pk::Acc<T> sum = 0;
  for (long long i = threadIdx.x; i < summed.count; i += blockDim.x) sum += pk::Acc<T>(terms[summed.offset(i)]);

  __shared__ pk::Acc<T> sums[1024];
  sums[threadIdx.x] = sum;
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) out[output] = T(sums[0]);
}
