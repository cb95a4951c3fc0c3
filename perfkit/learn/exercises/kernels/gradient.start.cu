// Forward was: out[col] = (1 - f) * x[left] + f * x[left + 1], where x is 0 outside its row.
__global__ void sample_backward(const float* x, const float* offset, const float* grad,
                                float* grad_x, float* grad_offset, int rows, int cols) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= rows * cols) return;
  int col = i % cols, row_start = i - col;

  float position = col + offset[i];
  int left = (int)position;
  float f = position - left;
  bool has_left = left >= 0 && left < cols, has_right = left + 1 >= 0 && left + 1 < cols;

  if (has_left) atomicAdd(&grad_x[row_start + left], (1 - f) * grad[i]);
  if (has_right) atomicAdd(&grad_x[row_start + left + 1], f * grad[i]);
  float slope = (has_right ? x[row_start + left + 1] : 0) - (has_left ? x[row_start + left] : 0);
  grad_offset[i] = slope * grad[i];
}
