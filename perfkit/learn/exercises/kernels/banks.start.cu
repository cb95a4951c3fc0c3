__global__ void short_row_sums(const float* x, float* out, int rows) {
  __shared__ float tile[256][32];
  int t = threadIdx.x, first = blockIdx.x * 256;  // the block's first row
  for (int i = t; i < 256 * 32; i += 256)
    if (first + i / 32 < rows) tile[i / 32][i % 32] = x[first * 32 + i];
  __syncthreads();

  if (first + t >= rows) return;
  float sum = 0;
  for (int k = 0; k < 32; k++) sum += tile[t][k];
  out[first + t] = sum;
}
