__global__ void column_means(const __half* x, __half* out, int rows, int cols) {
  int col = blockIdx.x * blockDim.x + threadIdx.x;
  if (col >= cols) return;
  __half sum = __float2half(0);
  for (int row = 0; row < rows; row++) sum += x[row * cols + col];
  out[col] = sum / __float2half(rows);
}
