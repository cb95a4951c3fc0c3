__device__ float blend(float x, float y, float w) { return x + w * (y - x); }

__global__ void lerp(const float* x, const float* y, float* out, float w, int n) {
  int first = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  for (int i = first; i < n; i += threads) out[i] = blend(x[i], y[i], w);
}
