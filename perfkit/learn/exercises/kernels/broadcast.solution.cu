__global__ void lerp(const float* x, const float* y, float* out, float w,
                     int size0, int size1, int size2, int stride0, int stride1, int stride2) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= size0 * size1 * size2) return;
  int i0 = i / size2 / size1, i1 = i / size2 % size1, i2 = i % size2;
  float start = x[i0 * stride0 + i1 * stride1 + i2 * stride2];
  out[i] = start + w * (y[i] - start);
}
