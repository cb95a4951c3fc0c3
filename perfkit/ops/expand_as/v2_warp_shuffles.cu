// Rung 2: load 16 bytes at a time, and add within a warp by shuffles.
// Rung 1 paid a division for every term and a barrier for every level of its tree. Still one block
// for each output, though: with few outputs, most of the GPU stands idle.
#include "strided.cuh"

template <typename T> __global__ void sum_warp_shuffles(const T* grad, T* out, Strided kept, Strided summed) {
  long long output = blockIdx.x;
  const T* terms = grad + kept.offset(output);

  // Wide loads need terms that are side by side, from an address that is a multiple of 16.
  constexpr int WIDTH = 16 / sizeof(T);
  bool side_by_side = summed.rank == 1 && summed.stride[0] == 1;
  long long head = min((long long)((0 - (uintptr_t)terms) % 16 / sizeof(T)), summed.count);
  long long vectors = side_by_side ? (summed.count - head) / WIDTH : 0;

  pk::Acc<T> sum = 0;
#pragma unroll 4
  for (long long i = threadIdx.x; i < vectors; i += blockDim.x) {
    pk::Vec<T, WIDTH> vector = reinterpret_cast<const pk::Vec<T, WIDTH>*>(terms + head)[i];
    for (int e = 0; e < WIDTH; e++) sum += pk::Acc<T>(vector.at[e]);
  }
  for (long long i = threadIdx.x; i < summed.count - vectors * WIDTH; i += blockDim.x)
    sum += pk::Acc<T>(terms[summed.offset(i < head ? i : i + vectors * WIDTH)]);

  __shared__ pk::Acc<T> sums[32];
  sum = pk::warp_sum(sum);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x < 32) sum = pk::warp_sum(threadIdx.x < blockDim.x / 32 ? sums[threadIdx.x] : 0);
  if (threadIdx.x == 0) out[output] = T(sum);
}
