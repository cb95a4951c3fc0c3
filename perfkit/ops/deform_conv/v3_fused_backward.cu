// One backward kernel in place of three. It reads the columns' gradients once, and since it has the four corners
// at hand, it writes the columns over them, ready for the weight's gradient.
#include "by_sample.cuh"

template <typename T, typename Offset, typename Mask = Offset>
__global__ void fused_atomics(const T* x, const Offset* offset, const Mask* mask, T* columns, pk::Acc<T>* grad_x,
                              Offset* grad_offset, Mask* grad_mask, Geometry g) {
  by_sample<WANTS_INPUT, WANTS_POINTS, WANTS_COLUMNS>(x, offset, mask, columns, grad_x, grad_offset, grad_mask, g);
}
