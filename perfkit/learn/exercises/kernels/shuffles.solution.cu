__device__ float warp_total(float value) {  // lane 0 gets it
  for (int step = 16; step > 0; step /= 2) value += __shfl_down_sync(0xffffffff, value, step);
  return value;
}

__global__ void row_sums(const float* x, float* out, int cols) {
  const float* row = x + (long long)blockIdx.x * cols;
  int t = threadIdx.x;  // 0 to 255: lane t % 32 of warp t / 32
  float sum = 0;
  for (int i = t; i < cols; i += 256) sum += row[i];

  __shared__ float sums[8];
  sum = warp_total(sum);
  if (t % 32 == 0) sums[t / 32] = sum;
  __syncthreads();
  if (t >= 32) return;
  sum = warp_total(t < 8 ? sums[t] : 0);
  if (t == 0) out[blockIdx.x] = sum;
}
