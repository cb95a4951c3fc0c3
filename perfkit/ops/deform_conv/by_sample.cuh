// The backward pass, one sample at a time. LANES threads share a sample, and go through its channels together.
#pragma once
#include "vectors.cuh"

// `columns` holds the columns' gradients. With COLUMNS, the columns themselves are written over them.
template <bool INPUT, bool POINTS, bool COLUMNS, typename T, typename Offset, typename Mask>
__device__ void by_sample(const T* x, const Offset* offset, const Mask* mask, T* columns, pk::Acc<T>* grad_x,
                          Offset* grad_offset, Mask* grad_mask, const Geometry& g) {
  using Acc = pk::Acc<T>;
  unsigned points = g.groups() * TAPS, group = blockIdx.x % points / TAPS, tap = blockIdx.x % TAPS;
  unsigned i = blockIdx.x / points * (blockDim.x / LANES) + threadIdx.x / LANES, lane = threadIdx.x % LANES;
  bool real = i < g.images * g.area();

  Pixel pixel = nth_pixel(g, real ? i : 0, 8);
  Deformation<Offset, Mask> deformation(g, offset, mask, pixel);
  Sample<Acc> s = deformation.template place<Acc>(g, tap, deformation.read(g, group, tap));

  Acc dots[4] = {};
  for (unsigned in_group = lane * WIDTH; real && in_group < GROUP; in_group += LANES * WIDTH) {
    unsigned channel = group * GROUP + in_group;
    T* column = columns + pixel.in_batch(g) * g.channels * TAPS + in_columns(channel, tap);
    Vector<Acc> grad = load_to_overwrite(column).values();
    Corners<T> corners;
    if constexpr (POINTS || COLUMNS) corners.load(g, x + pixel.image * g.x_image, channel, s);
    if constexpr (COLUMNS) pk::store_as(column, corners.blend(0, masked_weights(s)));
#pragma unroll
    for (int c = 0; c < 4; c++) {
      Vector<Acc> values = corners.loaded[0][c].values(), share;
#pragma unroll
      for (int e = 0; e < WIDTH; e++) {
        dots[c] += grad.at[e] * values.at[e];
        share.at[e] = s.weight(c) * s.mask * grad.at[e];
      }
      if (INPUT && g.holds(s.y + c / 2, s.x + c % 2))
        add_atomically(at(plane_of(grad_x, g, pixel.image, group), corner_pixel(g, s, c) * GROUP + in_group), share);
    }
  }
  if constexpr (POINTS) {
#pragma unroll
    for (int c = 0; c < 4; c++) dots[c] = pk::warp_sum<LANES>(dots[c]);
    if (real && lane == 0) write_point_grads(g, pixel, group, tap, s, dots, grad_offset, grad_mask);
  }
}
