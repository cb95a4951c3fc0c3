// Rung 5: move 16 bytes with each access, and compile the index arithmetic for the pattern at hand.
// Rung 4 paid a 64-bit division for every element. broadcast.cuh has the loops, and these are the formulas.
//
// Rung 6 is the same kernels, given gradients of the inputs' own shapes. The loop then sums a broadcast
// input's gradient as it computes it, where rung 5 writes it at full size and reads it back.
#include "../_broadcast/broadcast.cuh"
#include "lerp.cuh"

using broadcast::Operand;

// The weight is a tensor where w_data is given, and otherwise `scalar`, with 1 - scalar worked out in double.
template <typename T, typename W = T>
__global__ void PK_BROADCAST lerp_forward(const T* x_data, const T* y_data, const W* w_data, T* out_data,
                                          pk::Acc<T> scalar, pk::Acc<T> complement, broadcast::Layout layout) {
  Operand<0, T> x(x_data);
  Operand<1, T> y(y_data);
  Operand<2, W> w(w_data);
  Operand<3, T> out(out_data);
  auto formula = [&] {
    out.value = interpolate(x.value, y.value, w.used ? w.value : scalar, w.used ? 1 - w.value : complement);
  };
  broadcast::run(layout, formula, x, y, w, out);
}

// What only a tensor weight needs comes last, so that the rest shares one cache line of arguments.
template <typename T, typename W = T, typename DX = T, typename DY = T, typename DW = T>
__global__ void PK_BROADCAST lerp_backward(const T* grad_data, DX* dx_data, DY* dy_data, pk::Acc<T> scalar,
                                           pk::Acc<T> complement, broadcast::Layout layout, const T* x_data,
                                           const T* y_data, const W* w_data, DW* dw_data) {
  Operand<0, T> grad(grad_data);
  Operand<1, T> x(x_data);
  Operand<2, T> y(y_data);
  Operand<3, W> w(w_data);
  Operand<4, DX> dx(dx_data);
  Operand<5, DY> dy(dy_data);
  Operand<6, DW> dw(dw_data);
  auto formula = [&] {
    dx.value = grad.value * (w.used ? 1 - w.value : complement);
    dy.value = grad.value * (w.used ? w.value : scalar);
    dw.value = grad.value * (y.value - x.value);
  };
  broadcast::run(layout, formula, grad, x, y, w, dx, dy, dw);
}
