__device__ float blend(float x, float y, float w) { return x + w * (y - x); }

__global__ void lerp(const float* x, const float* y, float* out, float w, int n) {
  int first = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  for (int i = first; i < n / 4; i += threads) {
    float4 a = ((const float4*)x)[i], b = ((const float4*)y)[i];
    ((float4*)out)[i] = make_float4(blend(a.x, b.x, w), blend(a.y, b.y, w), blend(a.z, b.z, w), blend(a.w, b.w, w));
  }
  int tail = n / 4 * 4 + first;  // up to three elements are left, for the first three threads
  if (tail < n) out[tail] = blend(x[tail], y[tail], w);
}
