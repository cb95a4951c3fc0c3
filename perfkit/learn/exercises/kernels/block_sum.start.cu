__global__ void row_sums(const float* x, float* out, int cols) {
  const float* row = x + (long long)blockIdx.x * cols;
  int t = threadIdx.x;  // 0 to 255
  if (t == 0) {
    float sum = 0;
    for (int i = 0; i < cols; i++) sum += row[i];
    out[blockIdx.x] = sum;
  }
}
