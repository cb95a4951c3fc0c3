__global__ void row_sums(const float* x, float* out, int cols) {
  const float* row = x + (long long)blockIdx.x * cols;
  int t = threadIdx.x;  // 0 to 255
  float sum = 0;
  for (int i = t; i < cols; i += 256) sum += row[i];

  __shared__ float sums[256];
  sums[t] = sum;
  for (int step = 128; step > 0; step /= 2) {
    __syncthreads();  // all of the last round is written before any of it is read
    if (t < step) sums[t] += sums[t + step];
  }
  if (t == 0) out[blockIdx.x] = sums[0];
}
