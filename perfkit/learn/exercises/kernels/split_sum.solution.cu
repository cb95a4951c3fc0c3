__device__ float block_total(float value) {  // thread 0 gets it
  __shared__ float sums[8];
  value = pk::warp_sum(value);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  return pk::warp_sum(threadIdx.x < 8 ? sums[threadIdx.x] : 0);
}

__global__ void row_sums(const float* x, float* out, int cols) {
  const float* row = x + (long long)blockIdx.y * cols;
  float sum = 0;
  int threads = gridDim.x * blockDim.x;  // on this row
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < cols; i += threads) sum += row[i];
  sum = block_total(sum);
  if (threadIdx.x == 0) atomicAdd(&out[blockIdx.y], sum);
}
