__global__ void column_means(const __half* x, __half* out, int rows, int cols) {
  int col = blockIdx.x * blockDim.x + threadIdx.x;
  if (col >= cols) return;
  float sum = 0;
  for (int row = 0; row < rows; row++) sum += __half2float(x[row * cols + col]);
  out[col] = __float2half(sum / rows);  // the only rounding to float16, after the division
}
