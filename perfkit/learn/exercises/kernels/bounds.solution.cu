__global__ void scale_and_add(const float* x, const float* y, float* out, float a, int n) {
  int threads = gridDim.x * blockDim.x;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += threads) {
    out[i] = a * x[i] + y[i];
  }
}
