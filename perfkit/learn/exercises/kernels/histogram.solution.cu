__global__ void histogram(const int* x, int* counts, int n) {
  __shared__ int bins[256];
  int t = threadIdx.x, threads = gridDim.x * blockDim.x;
  bins[t] = 0;
  __syncthreads();  // all are cleared before any is added to

  for (int i = blockIdx.x * blockDim.x + t; i < n; i += threads)
    atomicAdd(&bins[x[i]], 1);
  __syncthreads();  // all are complete before any is read

  atomicAdd(&counts[t], bins[t]);
}
