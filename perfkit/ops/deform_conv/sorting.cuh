// The prefix sum of a counting sort, by a whole block.
#pragma once

// Turns the count in each of `sorted.bins` into the sum of those before it. One more bin gets the sum of all.
template <int BINS, typename Sorted> __device__ void count_before(Sorted& sorted) {
  constexpr int MINE = BINS / THREADS;
  int *bins = sorted.bins + threadIdx.x * MINE, lane = threadIdx.x % 32, warp = threadIdx.x / 32, own = 0;
#pragma unroll
  for (int b = 0; b < MINE; b++) own += bins[b];
  int sum = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    int before = __shfl_up_sync(0xffffffff, sum, distance);
    if (lane >= distance) sum += before;
  }
  if (lane == 31) sorted.warps[warp] = sum;
  __syncthreads();
  sum -= own;
#pragma unroll
  for (int w = 0; w < THREADS / 32 - 1; w++) sum += w < warp ? sorted.warps[w] : 0;
#pragma unroll
  for (int b = 0; b < MINE; b++) {
    int count = bins[b];
    bins[b] = sum, sum += count;
  }
  if (threadIdx.x == THREADS - 1) sorted.bins[BINS] = sum;
  __syncthreads();
}
