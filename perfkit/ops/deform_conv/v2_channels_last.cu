// x is converted to channels-last, so that a thread loads, stores and adds a vector of channels for each coordinate
// that it works out. The forward pass is gather.cu, and the backward is that and these two.
#include "by_sample.cuh"

template <typename T, typename Offset, typename Mask = Offset>
__global__ void scatter_atomics(const T* x, const Offset* offset, const Mask* mask, T* columns, pk::Acc<T>* grad_x,
                                Offset* grad_offset, Mask* grad_mask, Geometry g) {
  by_sample<true, false, false>(x, offset, mask, columns, grad_x, grad_offset, grad_mask, g);
}

template <typename T, typename Offset, typename Mask = Offset>
__global__ void point_grads(const T* x, const Offset* offset, const Mask* mask, T* columns, pk::Acc<T>* grad_x,
                            Offset* grad_offset, Mask* grad_mask, Geometry g) {
  by_sample<false, true, false>(x, offset, mask, columns, grad_x, grad_offset, grad_mask, g);
}
