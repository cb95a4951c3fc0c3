// Rung 4: read each input where it lies, through its strides.
// Up to rung 3 a small input was first written out at full size, only to be read straight back.
#include "../expand_as/strided.cuh"
#include "lerp.cuh"

template <typename T, typename W = T>
__global__ void strided_forward(const T* x, const T* y, const W* w, T* out, long long count, double scalar,
                                Strided x_at, Strided y_at, Strided w_at) {
  using A = pk::Acc<T>;
  long long i = pk::thread_index();
  if (i >= count) return;
  A weight = w ? A(w[w_at.offset(i)]) : A(scalar), complement = w ? 1 - weight : A(1 - scalar);
  out[i] = T(interpolate(A(x[x_at.offset(i)]), A(y[y_at.offset(i)]), weight, complement));
}

template <typename T, typename W = T>
__global__ void strided_backward(const T* grad, const T* x, const T* y, const W* w, T* dx, T* dy, W* dw,
                                 long long count, double scalar, Strided grad_at, Strided x_at, Strided y_at,
                                 Strided w_at) {
  using A = pk::Acc<T>;
  long long i = pk::thread_index();
  if (i >= count) return;
  A weight = w ? A(w[w_at.offset(i)]) : A(scalar), complement = w ? 1 - weight : A(1 - scalar);
  A g = A(grad[grad_at.offset(i)]);
  if (dx) dx[i] = T(g * complement);
  if (dy) dy[i] = T(g * weight);
  if (dw) dw[i] = W(g * (A(y[y_at.offset(i)]) - A(x[x_at.offset(i)])));
}
