// Rung 0: kernels for inputs of one shape, which is all that the old benchmark cases had.
// Any other input is expanded to full size first, and its gradient is summed afterwards. Rungs 1 to 3
// keep these kernels, and mend what happens around them.
#include "lerp.cuh"

template <typename T, typename W = T>
__global__ void same_shape_forward(const T* x, const T* y, const W* w, T* out, long long count, double scalar) {
  using A = pk::Acc<T>;
  long long i = pk::thread_index();
  if (i >= count) return;
  A weight = w ? A(w[i]) : A(scalar), complement = w ? 1 - weight : A(1 - scalar);
  out[i] = T(interpolate(A(x[i]), A(y[i]), weight, complement));
}

template <typename T, typename W = T>
__global__ void same_shape_backward(const T* grad, const T* x, const T* y, const W* w, T* dx, T* dy, W* dw,
                                    long long count, double scalar) {
  using A = pk::Acc<T>;
  long long i = pk::thread_index();
  if (i >= count) return;
  A weight = w ? A(w[i]) : A(scalar), complement = w ? 1 - weight : A(1 - scalar);
  A g = A(grad[i]);
  if (dx) dx[i] = T(g * complement);
  if (dy) dy[i] = T(g * weight);
  if (dw) dw[i] = W(g * (A(y[i]) - A(x[i])));
}
