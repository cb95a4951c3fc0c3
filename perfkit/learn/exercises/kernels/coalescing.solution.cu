__global__ void add_bias(const float* x, const float* bias, float* out, int rows, int cols) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= rows * cols) return;
  int row = i / cols;
  int col = i % cols;  // so neighbouring threads take neighbouring columns
  out[row * cols + col] = x[row * cols + col] + bias[col];
}
