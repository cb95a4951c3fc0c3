// im2col and col2im, one element at a time, on NCHW tensors. The columns are [channel, tap, image, pixel].
// A rung says how to `locate` a sample, and its launch says in which type, Real, to compute.
#pragma once

struct Task { long long row; Pixel pixel; };

// The row that this thread works on, and its pixel there.
__device__ inline Task task_of(const Geometry& g) {
  long long i = pk::thread_index(), image = i / g.area();
  int pixel = i % g.area();
  return {image / g.images, {int(image % g.images), pixel / g.out_width, pixel % g.out_width}};
}

__device__ inline long long column_of(const Geometry& g, Pixel pixel, long long channel, int tap) {
  return (channel * TAPS + tap) * g.images * g.area() + pixel.in_batch(g);
}

// Where a corner lies in x, or -1 if it is outside.
template <typename Real>
__device__ long long corner_of(const Geometry& g, Pixel pixel, long long channel, Sample<Real> s, int corner) {
  int y = s.y + corner / 2, x = s.x + corner % 2;
  return g.holds(y, x) ? (((long long)pixel.image * g.channels + channel) * g.height + y) * g.width + x : -1;
}

// A thread for each channel and pixel.
template <typename T, typename Real>
__global__ void im2col(const T* x, const T* offset, const T* mask, T* columns, Geometry g) {
  auto [channel, pixel] = task_of(g);
  if (channel >= g.channels) return;
  for (int tap = 0; tap < TAPS; tap++) {
    Sample<Real> s = locate<Real>(g, Deformation<T, T>(g, offset, mask, pixel), channel / GROUP, tap);
    Real value = Real(0);
    for (int corner = 0; corner < 4; corner++) {
      long long place = corner_of(g, pixel, channel, s, corner);
      value += s.weight(corner) * (place < 0 ? Real(0) : Real(x[place]));
    }
    columns[column_of(g, pixel, channel, tap)] = T(value * s.mask);
  }
}

// A thread for each channel, tap and pixel.
template <typename T, typename Real>
__global__ void col2im_atomics(const T* offset, const T* mask, const T* grad_columns, Real* grad_x, Geometry g) {
  auto [row, pixel] = task_of(g);
  int channel = row / TAPS, tap = row % TAPS;
  if (channel >= g.channels) return;
  Sample<Real> s = locate<Real>(g, Deformation<T, T>(g, offset, mask, pixel), channel / GROUP, tap);
  Real grad = Real(grad_columns[column_of(g, pixel, channel, tap)]) * s.mask;
  for (int corner = 0; corner < 4; corner++) {
    long long place = corner_of(g, pixel, channel, s, corner);
    if (place >= 0) atomicAdd(grad_x + place, s.weight(corner) * grad);
  }
}

// A thread for each offset group, tap and pixel.
template <typename T, typename Real>
__global__ void col2im_points(const T* x, const T* offset, const T* mask, const T* grad_columns, T* grad_offset,
                              T* grad_mask, Geometry g) {
  auto [row, pixel] = task_of(g);
  int group = row / TAPS, tap = row % TAPS;
  if (group >= g.groups()) return;
  Sample<Real> s = locate<Real>(g, Deformation<T, T>(g, offset, mask, pixel), group, tap);
  Real dots[4] = {Real(0), Real(0), Real(0), Real(0)};
  for (int channel = group * GROUP; channel < (group + 1) * GROUP; channel++) {
    Real grad = Real(grad_columns[column_of(g, pixel, channel, tap)]);
    for (int corner = 0; corner < 4; corner++) {
      long long place = corner_of(g, pixel, channel, s, corner);
      if (place >= 0) dots[corner] += grad * Real(x[place]);
    }
  }
  write_point_grads(g, pixel, group, tap, s, dots, grad_offset, grad_mask);
}
