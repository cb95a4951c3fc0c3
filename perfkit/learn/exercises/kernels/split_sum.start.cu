__device__ float block_total(float value) {  // thread 0 gets it
  __shared__ float sums[8];
  value = pk::warp_sum(value);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  return pk::warp_sum(threadIdx.x < 8 ? sums[threadIdx.x] : 0);
}

__global__ void row_sums(const float* x, float* out, int cols) {
  if (blockIdx.x > 0) return;  // each row has gridDim.x blocks, and only one works
  const float* row = x + (long long)blockIdx.y * cols;
  float sum = 0;
  for (int i = threadIdx.x; i < cols; i += blockDim.x) sum += row[i];
  sum = block_total(sum);
  if (threadIdx.x == 0) out[blockIdx.y] = sum;
}
