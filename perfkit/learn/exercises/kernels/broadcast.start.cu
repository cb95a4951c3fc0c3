__global__ void lerp(const float* x, const float* y, float* out, float w,
                     int size0, int size1, int size2, int stride0, int stride1, int stride2) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= size0 * size1 * size2) return;
  float start = x[i];
  out[i] = start + w * (y[i] - start);
}
